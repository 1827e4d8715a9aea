#include "instance.h"

#include <algorithm>

#include "base/fail.h"
#include "steppe/device.h"

namespace steppe::triton {
namespace {

Device device_of(api::Instance* instance, const std::optional<Device>& asked) {
  const api::InstanceKind kind = get(api::TRITONBACKEND_ModelInstanceKind, instance);
  if (kind == api::InstanceKind::kModel) {
    if (asked) return *asked;
    const std::optional<int> gpu = first_usable_gpu();
    return gpu ? Device::cuda(*gpu) : Device::cpu();
  }
  const Device device = kind == api::InstanceKind::kGpu
                            ? Device::cuda(get(api::TRITONBACKEND_ModelInstanceDeviceId, instance))
                            : Device::cpu();
  if (asked && asked != device) {
    fail(ErrorKind::kInvalidArgument,
         "the parameter device is {}, but instance_group puts an instance on {}. Give the group KIND_MODEL, or leave "
         "the parameter out",
         name_of(*asked), name_of(device));
  }
  return device;
}

}  // namespace

struct Instance::Result {
  struct Output {
    NamedTensor whole;
    std::vector<Part> parts;
  };
  std::vector<Output> outputs;
  std::int64_t rows = 0;
  Times times;
};

Instance::Instance(api::Instance* handle, ServedModel& model)
    : handle_(handle), model_(model), session_(model.session_on(device_of(handle, model.options().session.device))) {
  log(api::LogLevel::kInfo, fmt::format("Steppe {} runs {} on {} with the precision {}", version(),
                                        quote(get(api::TRITONBACKEND_ModelInstanceName, handle)),
                                        name_of(session_->device()), name_of(session_->precision())));
}

void Instance::execute(std::span<api::Request*> handles) {
  std::vector<Request> requests;
  for (api::Request* handle : handles) requests.emplace_back(handle_, handle);
  std::vector<Request*> waiting;
  waiting.reserve(requests.size());

  for (Request& request : requests) {
    try {
      request.read(session_->device());
      waiting.push_back(&request);
    } catch (const std::exception& error) {
      request.refuse(error);
    }
  }
  for (auto first = waiting.begin(); first != waiting.end();) {
    const auto joins = [&](const Request* request) { return can_join(**first, *request, model_.batching()); };
    const auto last = std::stable_partition(first + 1, waiting.end(), joins);
    serve({first, last});
    first = last;
  }
  try {
    if (model_.options().releases_memory) session_->release_memory();
  } catch (const std::exception& error) {
    log(api::LogLevel::kWarning, error.what());
  }
}

// A failed run does not say whose data failed it. So each half is tried again, until a request fails alone.
void Instance::serve(Batch batch) noexcept {
  try {
    return respond(batch, run(batch));
  } catch (const std::exception& error) {
    if (batch.size() == 1) return batch.front()->refuse(error);
  }
  serve(batch.first(batch.size() / 2));
  serve(batch.subspan(batch.size() / 2));
}

// A blocking run, since only that repeats itself when the precision "auto" meets an overflow. The GPU stays busy
// between runs if it has a second instance.
Instance::Result Instance::run(Batch batch) {
  const Batching& batching = model_.batching();
  Result result{.rows = rows_in(batch, batching), .times = {.start = now()}};
  const std::vector<NamedTensor> inputs = join_inputs(batch, batching, session_->device(), copier_);
  const std::vector<OutputRequest> wanted = wanted_outputs(batch, batching, session_->device());
  result.times.run_start = now();
  const std::vector<Tensor> tensors = wanted.empty() ? std::vector<Tensor>() : session_->run(inputs, wanted);
  result.times.run_end = now();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    const NamedTensor whole{wanted[i].name, tensors[i]};
    result.outputs.push_back({whole, split_output(whole, batch, batching)});
  }
  return result;
}

void Instance::respond(Batch batch, const Result& result) noexcept {
  std::vector<Request*> answered;
  std::vector<Copy> copies;
  for (std::size_t i = 0; i < batch.size(); ++i) {
    Request& request = *batch[i];
    const std::size_t earlier_copies = copies.size();
    try {
      for (const auto& [whole, parts] : result.outputs) {
        const auto& [shape, buffer] = parts[i];
        if (request.outputs.contains(whole.name))
          copies.push_back({buffer, request.add_output(whole.name, whole.tensor.dtype(), shape, buffer.device)});
        if (std::ranges::count(model_.batching().states, whole.name) > 0)
          copies.push_back({buffer, request.add_state(whole.name, whole.tensor.dtype(), shape, buffer.device)});
      }
      answered.push_back(&request);
    } catch (const std::exception& error) {
      // As when its region of shared memory is too small.
      copies.resize(earlier_copies);
      request.refuse(error);
    }
  }

  try {
    copier_.copy(copies);
  } catch (const std::exception& error) {
    for (Request* request : answered) request->refuse(error);
    return;
  }
  const Times& times = result.times;
  log_if_failed(TRITONBACKEND_ModelInstanceReportBatchStatistics(handle_, result.rows, times.start, times.run_start,
                                                                 times.run_end, now()));
  for (Request* request : answered) request->answer(times);
}

}  // namespace steppe::triton
