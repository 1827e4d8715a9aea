#include "request.h"

#include <chrono>

#include "base/fail.h"

namespace steppe::triton {
namespace {

/// Fails if no tensor can have that shape.
std::size_t bytes_of(DType dtype, const Shape& shape) { return Tensor(dtype, shape, nullptr, nullptr).bytes(); }

std::pair<std::string, RequestInput> read_input(api::Input* handle, Device preferred) {
  const char* name = nullptr;
  api::DataType type{};
  const std::int64_t* extents = nullptr;
  std::uint32_t rank = 0;
  std::uint32_t piece_count = 0;
  check(TRITONBACKEND_InputProperties(handle, &name, &type, &extents, &rank, nullptr, &piece_count));
  RequestInput input{.dtype = to_dtype(type), .shape = Shape(extents, extents + rank)};
  const std::size_t needed = bytes_of(input.dtype, input.shape);
  input.size = static_cast<std::int64_t>(needed / size_of(input.dtype));

  std::size_t given = 0;
  for (std::uint32_t i = 0; i < piece_count; ++i) {
    const void* data = nullptr;
    std::uint64_t bytes = 0;
    Place place(preferred);
    check(TRITONBACKEND_InputBuffer(handle, i, &data, &bytes, &place.type, &place.gpu));
    if (bytes > 0) input.pieces.push_back({static_cast<std::byte*>(const_cast<void*>(data)), bytes, place.device()});
    given += bytes;
  }
  if (given != needed) {
    fail(ErrorKind::kInvalidArgument, "the input {} has {} bytes, but {} needs {}", quote(name), given,
         describe(input.dtype, input.shape), needed);
  }
  return {name, std::move(input)};
}

template <class Handle, class Allocate>
Buffer buffer_from(Allocate allocate, Handle* handle, const std::string& name, std::size_t bytes, Device preferred) {
  void* data = nullptr;
  Place place(preferred);
  check(allocate(handle, &data, bytes, &place.type, &place.gpu));
  if (data == nullptr && bytes > 0)
    fail(ErrorKind::kOutOfMemory, "Triton gave no memory for the output {}", quote(name));
  return {static_cast<std::byte*>(data), bytes, place.device()};
}

}  // namespace

std::uint64_t now() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void Request::read(Device preferred) {
  for (std::uint32_t i = 0, count = get(api::TRITONBACKEND_RequestInputCount, handle_); i < count; ++i) {
    api::Input* input = nullptr;
    check(TRITONBACKEND_RequestInputByIndex(handle_, i, &input));
    inputs.insert(read_input(input, preferred));
  }
  for (std::uint32_t i = 0, count = get(api::TRITONBACKEND_RequestOutputCount, handle_); i < count; ++i) {
    const char* name = nullptr;
    check(TRITONBACKEND_RequestOutputName(handle_, i, &name));
    outputs.insert(name);
  }
}

bool Request::wants_on_gpu(const std::string& output, Device gpu) const {
  Place place(gpu);
  api::Error* unknown =
      TRITONBACKEND_RequestOutputBufferProperties(handle_, output.c_str(), nullptr, &place.type, &place.gpu);
  if (unknown == nullptr) return place.device().is_cuda();
  // Not every kind of client can say. `add_output` learns the real place.
  TRITONSERVER_ErrorDelete(unknown);
  return false;
}

Buffer Request::add_output(const std::string& name, DType dtype, const Shape& shape, Device preferred) {
  if (response_ == nullptr) check(TRITONBACKEND_ResponseNew(&response_, handle_));
  api::Output* output = nullptr;
  check(TRITONBACKEND_ResponseOutput(response_, &output, name.c_str(), to_triton(dtype), shape.data(), shape.size()));
  return buffer_from(api::TRITONBACKEND_OutputBuffer, output, name, bytes_of(dtype, shape), preferred);
}

Buffer Request::add_state(const std::string& name, DType dtype, const Shape& shape, Device preferred) {
  api::State* state = nullptr;
  check(TRITONBACKEND_StateNew(&state, handle_, name.c_str(), to_triton(dtype), shape.data(), shape.size()));
  states_.push_back(state);
  return buffer_from(api::TRITONBACKEND_StateBuffer, state, name, bytes_of(dtype, shape), preferred);
}

void Request::answer(const Times& times) noexcept {
  api::Error* error = nullptr;
  for (api::State* state : states_) {
    if (error == nullptr) error = TRITONBACKEND_StateUpdate(state);
  }
  end(error, times);
}

void Request::refuse(const std::exception& error) noexcept { end(to_triton(error), {}); }

void Request::end(api::Error* error, const Times& times) noexcept {
  // Before the response, so that a client that has its answer finds it in the statistics.
  log_if_failed(TRITONBACKEND_ModelInstanceReportStatistics(instance_, handle_, error == nullptr, times.start,
                                                            times.run_start, times.run_end, now()));
  if (response_ == nullptr) log_if_failed(TRITONBACKEND_ResponseNew(&response_, handle_));
  if (response_ != nullptr) log_if_failed(TRITONBACKEND_ResponseSend(response_, api::kFinalResponse, error));
  if (error != nullptr) TRITONSERVER_ErrorDelete(error);
  log_if_failed(TRITONBACKEND_RequestRelease(handle_, api::kReleaseAll));
}

}  // namespace steppe::triton
