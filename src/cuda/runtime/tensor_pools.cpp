#include "cuda/runtime/tensor_pools.h"

#include <utility>

#include "cuda/runtime/pending_work.h"
#include "cuda/runtime/stream.h"

namespace steppe::cuda {
namespace {

/// Pinned memory cannot be swapped out, so a caller who keeps every result must not get it without end.
constexpr std::size_t kMaxPinnedBytes = std::size_t{1} << 30;

std::size_t bytes_in(DType dtype, const std::vector<std::int64_t>& shape) {
  return Tensor(dtype, shape, nullptr, nullptr).bytes();
}

}  // namespace

TensorPools::TensorPools(const Gpu& gpu)
    : gpu(gpu), device(device_pool(gpu)), pinned(gpu, try_pinned_memory, kMaxPinnedBytes) {}

Tensor TensorPools::device_tensor(DType dtype, std::vector<std::int64_t> shape) {
  const std::size_t bytes = bytes_in(dtype, shape);
  const std::shared_ptr<void> memory = device.take(bytes);
  if (!memory) fail_for_room(gpu, bytes, "a tensor");
  // After taking it: another thread may just have dropped it, while a stream of the host program still reads it.
  PendingWork::on(gpu.index).wait();
  return {dtype, std::move(shape), memory.get(), memory, Device::cuda(gpu.index)};
}

Tensor TensorPools::host_tensor(DType dtype, std::vector<std::int64_t> shape) {
  const std::size_t bytes = bytes_in(dtype, shape);
  const std::shared_ptr<void> memory = bytes < Stream::kSmallCopyBytes ? nullptr : pinned.take(bytes);
  return memory ? Tensor(dtype, std::move(shape), memory.get(), memory) : Tensor(dtype, std::move(shape));
}

}  // namespace steppe::cuda
