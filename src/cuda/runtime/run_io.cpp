#include "cuda/runtime/run_io.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "plan/arena_layout.h"

namespace steppe::cuda {
namespace {

bool kernels_can_use(const Tensor& tensor) {
  return tensor.device().is_cuda() && tensor.size() > 0 && device_pointer(tensor.data()) % kBufferAlignment == 0;
}

bool is_placeholder(const Tensor& result) { return result.data() == nullptr && !result.device().is_cuda(); }

}  // namespace

bool gpu_touches(const Tensor& tensor) {
  return tensor.device().is_cuda() || Stream::copies_in_place(tensor.data(), tensor.bytes());
}

void* RunIo::take_io_buffer(std::size_t bytes) {
  const std::size_t offset = io_bytes_;
  io_bytes_ += ArenaLayout::padded(bytes);
  return context_.address_in(context_.io_buffers, offset, io_bytes_);
}

Tensor RunIo::new_gpu_tensor(DType dtype, const std::vector<std::int64_t>& shape) {
  return stream_ == 0 ? context_.pools.device_tensor(dtype, shape)
                      : context_.pools.stream_tensor(stream_, dtype, shape);
}

bool RunIo::kernels_can_write(int index) const {
  const Tensor& result = results_[index];
  const auto is_under = [&](const Tensor& input) { return overlap(input, result); };
  return kernels_can_use(result) &&
         (destinations_[index].allocate == nullptr || std::ranges::none_of(*inputs_, is_under));
}

void RunIo::place_inputs(const std::vector<Tensor>& inputs) {
  inputs_ = &inputs;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!context_.loaded.input_is_read[i]) continue;
    const Tensor& input = inputs[i];
    void*& address = context_.frame.addresses[plan_.input_buffers[i]];
    address = kernels_can_use(input) ? input.data() : take_io_buffer(input.bytes());
    if (!input.device().is_cuda()) {
      upload(input, address);
    } else if (address != input.data()) {
      copy_on_gpu(input.data(), address, input.bytes());
    }
  }
}

// An output whose shape depends on a count gets a buffer of the size of its bound, and its tensor after the wait. A
// small one keeps that buffer, which saves a copy and a second wait. Graphs for pieces would not follow its address.
void* RunIo::place_counted_output(int index, std::size_t bytes) {
  constexpr std::size_t kMaxKeptBytes = 64 << 10;
  has_counted_output_ = true;
  const Destination& destination = destinations_[index];
  const bool is_ours = destination.wanted && destination.device.is_cuda() && !destination.into &&
                       destination.allocate == nullptr && !destination.over_input;
  if (!is_ours || bytes == 0 || bytes > kMaxKeptBytes || context_.loaded.settings.runs_in_pieces)
    return take_io_buffer(bytes);
  return (bounded_[index] = new_gpu_tensor(DType::kUint8, {static_cast<std::int64_t>(bytes)})).data();
}

void* RunIo::place_output(int buffer, std::size_t bytes) {
  expect(plan_.buffers[buffer].home == Buffer::Home::kOutput, "a run makes no weights");
  const int index = plan_.buffers[buffer].index;
  const auto is_settled = [&](Slot extent) { return context_.frame.values.is_settled(extent); };
  const bool has_shape = std::ranges::all_of(plan_.output_shapes[index], is_settled);
  if (has_shape) make_result(index);
  void* address = !has_shape                 ? place_counted_output(index, bytes)
                  : kernels_can_write(index) ? results_[index].data()
                                             : take_io_buffer(bytes);
  if (context_.loaded.settings.poisons_memory && !destinations_[index].over_input)
    context_.stream.poison(address, bytes);
  return address;
}

// One that goes to new host memory is made last, so that the GPU works while the host finds that.
void RunIo::make_result(int index) {
  const Destination& destination = destinations_[index];
  if (!destination.into && !(destination.wanted && destination.device.is_cuda())) return;
  const DType dtype = plan_.buffers[plan_.output_buffers[index]].dtype;
  const std::vector<std::int64_t> shape = context_.frame.values.all(plan_.output_shapes[index]);
  require_fit(destination, dtype, shape);
  const Tensor* past = destination.over_input ? &(*inputs_)[*destination.over_input] : nullptr;
  if (past != nullptr && context_.loaded.overwritable_inputs[index] == destination.over_input &&
      kernels_can_use(*past) && past->shape() == shape) {
    results_[index] = *past;
  } else if (destination.into) {
    results_[index] = *destination.into;
  } else if (const auto bounded = bounded_.find(index); bounded != bounded_.end()) {
    const Tensor& memory = bounded->second;
    results_[index] = Tensor(dtype, shape, memory.data(), std::make_shared<Tensor>(memory), memory.device());
  } else {
    results_[index] =
        destination.allocate != nullptr ? allocate_for(destination, dtype, shape) : new_gpu_tensor(dtype, shape);
  }
}

void RunIo::copy_outputs() {
  Frame& frame = context_.frame;
  for (const int buffer : context_.loaded.output_order) {
    const Buffer& output = plan_.buffers[buffer];
    const Destination& destination = destinations_[output.index];
    Tensor& result = results_[output.index];
    if (has_counted_output_ && is_placeholder(result)) make_result(output.index);
    const void* address = frame.addresses[buffer];
    if (result.device().is_cuda()) {
      if (address != result.data()) copy_on_gpu(address, result.data(), result.bytes());
    } else if (destination.wanted || destination.into) {
      if (!destination.into)
        result = context_.pools.host_tensor(output.dtype, frame.values.all(plan_.output_shapes[output.index]));
      context_.stream.download(address, result.data(), result.bytes());
    }
  }
}

std::vector<Tensor> RunIo::take_memory() {
  std::vector<Tensor> memory = take_results();
  for (const auto& [index, tensor] : std::exchange(bounded_, {})) memory.push_back(tensor);
  return memory;
}

void RunIo::list_callers_memory(const std::vector<Tensor>& results, std::vector<Tensor>& list) const {
  for (std::size_t i = 0; i < results.size(); ++i) {
    if (results[i].has_owner() && (destinations_[i].into || destinations_[i].allocate != nullptr))
      list.push_back(results[i]);
  }
}

Tensor RunIo::transfer_on_gpu(const Tensor& result, const OutputRequest& request) {
  Tensor copy = request.into ? *request.into : new_gpu_tensor(result.dtype(), result.shape());
  copy_on_gpu(result.data(), copy.data(), result.bytes());
  return copy;
}

bool RunIo::can_outlive_call(const std::vector<Tensor>& tensors) const {
  const auto may_be_freed = [](const Tensor& tensor) { return !tensor.has_owner() && gpu_touches(tensor); };
  const auto writes_host = [](const Destination& to) {
    return to.into && !to.into->device().is_cuda() && gpu_touches(*to.into);
  };
  return std::ranges::none_of(tensors, may_be_freed) && std::ranges::none_of(destinations_, writes_host);
}

}  // namespace steppe::cuda
