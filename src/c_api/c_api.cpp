// The C interface, over the C++ one. No exception leaves it.
#include "steppe/c_api.h"

#include <algorithm>
#include <charconv>
#include <deque>
#include <map>
#include <new>
#include <span>

#include "base/fail.h"
#include "base/suggest.h"
#include "onnx/tensor_proto.h"
#include "steppe/device.h"
#include "steppe/session.h"

namespace steppe::c_api {

/// Descriptions for the caller, with the names and shapes that they point to.
class Descriptions {
 public:
  void add(const ValueInfo& value) {
    std::vector<std::int64_t> shape;
    for (const DeclaredDim& dim : value.shape.value_or(std::vector<DeclaredDim>()))
      shape.push_back(dim.extent.value_or(STEPPE_OPEN));
    SteppeTensor& view = add(value.name, std::move(shape), value.dtype);
    if (!value.shape) view.rank = STEPPE_OPEN;
  }

  void add(const std::string& name, const Tensor& tensor) {
    SteppeTensor& view = add(name, tensor.shape(), tensor.dtype());
    view.data = tensor.data();
    view.device = number_of(tensor.device());
  }

  const SteppeTensor* at(std::size_t index) const { return index < entries_.size() ? &entries_[index].view : nullptr; }

  static std::int32_t number_of(Device device) { return device.is_cuda() ? STEPPE_CUDA + device.index : STEPPE_CPU; }

 private:
  struct Entry {
    std::string name;
    std::vector<std::int64_t> shape;
    SteppeTensor view{};
  };

  SteppeTensor& add(const std::string& name, std::vector<std::int64_t> shape, std::optional<DType> dtype) {
    Entry& entry = entries_.emplace_back(Entry{name, std::move(shape)});
    return entry.view = {.name = entry.name.c_str(),
                         .shape = entry.shape.data(),
                         .rank = static_cast<std::int32_t>(entry.shape.size()),
                         .type = dtype ? static_cast<std::int32_t>(onnx::element_type_of(*dtype)) : STEPPE_OPEN};
  }

  std::deque<Entry> entries_;
};

}  // namespace steppe::c_api

struct SteppeSession {
  steppe::Session session;
  steppe::c_api::Descriptions inputs;
  steppe::c_api::Descriptions outputs;
};

struct SteppeOutputs {
  std::vector<steppe::Tensor> tensors;
  steppe::c_api::Descriptions descriptions;
  steppe::RunHandle handle;
};

namespace steppe::c_api {
namespace {

thread_local std::string last_error;

SteppeStatus status_of(ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kNoSuchFile:
      return STEPPE_NO_SUCH_FILE;
    case ErrorKind::kInvalidModel:
      return STEPPE_INVALID_MODEL;
    case ErrorKind::kUnsupported:
      return STEPPE_UNSUPPORTED;
    case ErrorKind::kInvalidArgument:
      return STEPPE_INVALID_ARGUMENT;
    case ErrorKind::kRunFailed:
      return STEPPE_RUN_FAILED;
    case ErrorKind::kDevice:
      return STEPPE_DEVICE_FAILED;
    case ErrorKind::kOutOfMemory:
      return STEPPE_OUT_OF_MEMORY;
    case ErrorKind::kInternal:
      break;
  }
  return STEPPE_INTERNAL_ERROR;
}

SteppeStatus record(SteppeStatus status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error.clear();
  }
  return status;
}

template <class Work>
SteppeStatus guarded(const Work& work) {
  try {
    work();
    return STEPPE_OK;
  } catch (const Error& error) {
    return record(status_of(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return record(STEPPE_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(STEPPE_INTERNAL_ERROR, error.what());
  }
}

template <class T>
T* present(T* pointer, std::string_view what) {
  if (pointer == nullptr) fail(ErrorKind::kInvalidArgument, "{} is a null pointer", what);
  return pointer;
}

template <class T>
std::span<const T> list_of(const T* first, std::size_t count, std::string_view what) {
  return {count == 0 ? first : present(first, what), count};
}

template <class Number>
Number parse_number(std::string_view key, std::string_view text) {
  Number number = 0;
  const char* end = text.data() + text.size();
  const std::from_chars_result read = std::from_chars(text.data(), end, number);
  if (read.ec != std::errc() || read.ptr != end)
    fail(ErrorKind::kInvalidArgument, "the option {} is {}, but must be a whole number", key, quote(text));
  return number;
}

template <class Value>
const Value& look_up(const std::map<std::string, Value>& table, const char* key, const char* noun) {
  if (const auto found = table.find(key); found != table.end()) return found->second;
  std::vector<std::string> known;
  std::string listed;
  for (const auto& [name, value] : table) listed += (listed.empty() ? "" : ", ") + known.emplace_back(name);
  fail(ErrorKind::kInvalidArgument, "the {} {} is not one of {}{}", noun, quote(key), listed, did_you_mean(key, known));
}

struct LoadOptions : SessionOptions {
  std::filesystem::path external_data_dir;
};

LoadOptions parse_options(const SteppeOption* options, std::size_t count) {
  using Setter = void (*)(LoadOptions&, const char*);
  const std::map<std::string, Setter> setters{
      {"device", [](LoadOptions& to, const char* text) { to.device = parse_device(text); }},
      {"precision", [](LoadOptions& to, const char* text) { to.precision = parse_precision(text); }},
      {"threads", [](LoadOptions& to, const char* text) { to.threads = parse_number<int>("threads", text); }},
      {"cache_dir", [](LoadOptions& to, const char* text) { to.cache_dir = text; }},
      {"external_data_dir", [](LoadOptions& to, const char* text) { to.external_data_dir = text; }},
      {"gpu_mem_limit",
       [](LoadOptions& to, const char* text) { to.gpu_mem_limit = parse_number<std::size_t>("gpu_mem_limit", text); }},
      {"keep_fp32", [](LoadOptions& to, const char* text) { to.keep_fp32.emplace_back(text); }}};
  LoadOptions parsed;
  for (const SteppeOption& option : list_of(options, count, "the list of options")) {
    look_up(setters, present(option.key, "an option's key"), "option")(parsed,
                                                                       present(option.value, "an option's value"));
  }
  return parsed;
}

/// `open` gives the model, from the folder of its external data.
template <class Open>
SteppeStatus load(const Open& open, const SteppeOption* options, std::size_t count, SteppeSession** result) {
  return guarded([&] {
    *present(result, "the place for the session") = nullptr;
    const LoadOptions parsed = parse_options(options, count);
    auto made = std::make_unique<SteppeSession>(SteppeSession{Session(open(parsed.external_data_dir), parsed)});
    for (const ValueInfo& input : made->session.info().inputs) made->inputs.add(input);
    for (const ValueInfo& output : made->session.info().outputs) made->outputs.add(output);
    *result = made.release();
  });
}

/// `role` and `name` say which tensor it is.
[[noreturn]] void reject(const char* role, const char* name, std::string_view fault) {
  fail(ErrorKind::kInvalidArgument, "{}{} has {}", role, name == nullptr ? "" : " " + quote(name), fault);
}

Device device_of(const SteppeTensor& tensor, const char* role, const char* name) {
  if (tensor.device < 0)
    reject(role, name, fmt::format("device {}, but needs STEPPE_CPU or STEPPE_CUDA + n", tensor.device));
  return tensor.device == STEPPE_CPU ? Device::cpu() : Device::cuda(tensor.device - STEPPE_CUDA);
}

std::vector<std::int64_t> shape_of(const SteppeTensor& tensor, const char* role, const char* name) {
  if (tensor.rank < 0 || tensor.rank > onnx::kMaxRank)
    reject(role, name, fmt::format("rank {}, but needs one from 0 to {}", tensor.rank, onnx::kMaxRank));
  if (tensor.rank > 0 && tensor.shape == nullptr) reject(role, name, "a null pointer for its shape");
  return {tensor.shape, tensor.shape + tensor.rank};
}

Tensor borrow(const SteppeTensor& tensor, const char* role, const char* name = nullptr) {
  const std::optional<DType> dtype = onnx::dtype_of(tensor.type);
  if (!dtype) reject(role, name, fmt::format("type {}, but needs one such as STEPPE_FLOAT32", tensor.type));
  Tensor borrowed(*dtype, shape_of(tensor, role, name), tensor.data, nullptr, device_of(tensor, role, name));
  if (borrowed.size() > 0 && tensor.data == nullptr) reject(role, name, "a null pointer for its data");
  if (reinterpret_cast<std::uintptr_t>(tensor.data) % size_of(*dtype) != 0)
    reject(role, name, fmt::format("data at an address that is no multiple of {}", size_of(*dtype)));
  return borrowed;
}

/// With a stream, the run is enqueued.
std::unique_ptr<SteppeOutputs> run(const Session& session, std::span<const SteppeTensor> inputs,
                                   std::span<const SteppeTensor> requests, std::optional<void*> stream = {}) {
  std::vector<NamedTensor> feed;
  for (const SteppeTensor& input : inputs)
    feed.push_back({present(input.name, "an input's name"), borrow(input, "input", input.name)});
  std::vector<OutputRequest> wanted;
  for (const SteppeTensor& request : requests) {
    wanted.push_back({present(request.name, "an output's name"), device_of(request, "output", request.name), {}});
    if (request.data != nullptr) wanted.back().into = borrow(request, "output", request.name);
  }
  auto outputs = std::make_unique<SteppeOutputs>();
  if (stream) {
    EnqueuedRun queued = wanted.empty() ? session.enqueue(feed, *stream) : session.enqueue(feed, wanted, *stream);
    outputs->tensors = std::move(queued.outputs);
    outputs->handle = std::move(queued.handle);
  } else {
    outputs->tensors = wanted.empty() ? session.run(feed) : session.run(feed, wanted);
  }
  for (std::size_t i = 0; i < outputs->tensors.size(); ++i)
    outputs->descriptions.add(wanted.empty() ? session.info().outputs[i].name : wanted[i].name, outputs->tensors[i]);
  return outputs;
}

void warm_up(const Session& session, std::span<const SteppeTensor> inputs) {
  std::map<std::string, std::vector<std::int64_t>> shapes;
  std::vector<NamedTensor> examples;
  for (const SteppeTensor& input : inputs) {
    const char* name = present(input.name, "an input's name");
    if (input.data != nullptr) {
      examples.push_back({name, borrow(input, "input", name)});
    } else if (!shapes.emplace(name, shape_of(input, "input", name)).second) {
      fail(ErrorKind::kInvalidArgument, "input {} is given twice", quote(name));
    }
  }
  session.warm_up(shapes, examples);
}

}  // namespace
}  // namespace steppe::c_api

using namespace steppe;
using namespace steppe::c_api;

const char* steppe_version() { return STEPPE_VERSION; }

const char* steppe_last_error() { return last_error.c_str(); }

SteppeStatus steppe_session_open(const char* path, const SteppeOption* options, size_t option_count,
                                 SteppeSession** session) {
  const auto open = [&](const std::filesystem::path& folder) { return Model::open(present(path, "the path"), folder); };
  return load(open, options, option_count, session);
}

SteppeStatus steppe_session_from_bytes(const void* bytes, size_t size, const SteppeOption* options, size_t option_count,
                                       SteppeSession** session) {
  const auto open = [&](const std::filesystem::path& folder) {
    return Model::from_bytes({static_cast<const char*>(present(bytes, "the model")), size}, folder);
  };
  return load(open, options, option_count, session);
}

void steppe_session_release(SteppeSession* session) { delete session; }

int32_t steppe_session_device(const SteppeSession* session) {
  return session == nullptr ? STEPPE_OPEN : Descriptions::number_of(session->session.device());
}

const SteppeTensor* steppe_session_input(const SteppeSession* session, size_t index) {
  return session == nullptr ? nullptr : session->inputs.at(index);
}

const SteppeTensor* steppe_session_output(const SteppeSession* session, size_t index) {
  return session == nullptr ? nullptr : session->outputs.at(index);
}

SteppeStatus steppe_session_stat(const SteppeSession* session, const char* name, int64_t* value) {
  return guarded([&] {
    const SessionStats stats = present(session, "the session")->session.stats();
    const std::map<std::string, std::int64_t> counts{{"plans", stats.plans},
                                                     {"kernels_compiled", stats.kernels_compiled},
                                                     {"kernels_from_cache", stats.kernels_from_cache},
                                                     {"direct_runs", stats.direct_runs},
                                                     {"graph_runs", stats.graph_runs},
                                                     {"graphs_held", stats.graphs_held},
                                                     {"weight_bytes", stats.weight_bytes},
                                                     {"arena_bytes", stats.arena_bytes}};
    *present(value, "the place for the count") = look_up(counts, present(name, "the count's name"), "count");
  });
}

SteppeStatus steppe_session_run(const SteppeSession* session, const SteppeTensor* inputs, size_t input_count,
                                const SteppeTensor* requests, size_t request_count, SteppeOutputs** outputs) {
  return guarded([&] {
    *present(outputs, "the place for the outputs") = nullptr;
    *outputs = run(present(session, "the session")->session, list_of(inputs, input_count, "the list of inputs"),
                   list_of(requests, request_count, "the list of requests"))
                   .release();
  });
}

SteppeStatus steppe_session_enqueue(const SteppeSession* session, const SteppeTensor* inputs, size_t input_count,
                                    const SteppeTensor* requests, size_t request_count, void* stream,
                                    SteppeOutputs** outputs) {
  return guarded([&] {
    *present(outputs, "the place for the outputs") = nullptr;
    *outputs = run(present(session, "the session")->session, list_of(inputs, input_count, "the list of inputs"),
                   list_of(requests, request_count, "the list of requests"), stream)
                   .release();
  });
}

SteppeStatus steppe_outputs_wait(const SteppeOutputs* outputs) {
  return guarded([&] { present(outputs, "the run")->handle.wait(); });
}

SteppeStatus steppe_outputs_query(const SteppeOutputs* outputs, int32_t* is_done) {
  return guarded(
      [&] { *present(is_done, "the place for the answer") = present(outputs, "the run")->handle.is_done() ? 1 : 0; });
}

SteppeStatus steppe_session_warm_up(const SteppeSession* session, const SteppeTensor* inputs, size_t input_count) {
  return guarded(
      [&] { warm_up(present(session, "the session")->session, list_of(inputs, input_count, "the list of inputs")); });
}

SteppeStatus steppe_session_release_memory(const SteppeSession* session) {
  return guarded([&] { present(session, "the session")->session.release_memory(); });
}

const SteppeTensor* steppe_outputs_get(const SteppeOutputs* outputs, size_t index) {
  return outputs == nullptr ? nullptr : outputs->descriptions.at(index);
}

void steppe_outputs_release(SteppeOutputs* outputs) { delete outputs; }

SteppeStatus steppe_copy(const SteppeTensor* from, const SteppeTensor* to) {
  return guarded([&] {
    copy(borrow(*present(from, "the source"), "the source"),
         borrow(*present(to, "the destination"), "the destination"));
  });
}
