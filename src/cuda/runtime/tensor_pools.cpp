#include "cuda/runtime/tensor_pools.h"

#include <utility>

#include "cuda/runtime/pending_work.h"
#include "cuda/runtime/stream.h"

namespace steppe::cuda {
namespace {

/// Pinned memory cannot be swapped out, so a caller who keeps every result must not get it without end.
constexpr std::size_t kMaxPinnedBytes = std::size_t{1} << 30;

/// Nothing says that a stream was destroyed. With more pools than this, they are all given up.
constexpr std::size_t kMaxStreamPools = 128;

std::size_t bytes_in(DType dtype, const std::vector<std::int64_t>& shape) {
  return Tensor(dtype, shape, nullptr, nullptr).bytes();
}

}  // namespace

TensorPools::TensorPools(const Gpu& gpu)
    : gpu_(gpu),
      device_(device_pool(gpu)),
      pinned_(gpu, try_pinned_memory, kMaxPinnedBytes),
      reports_(gpu, try_pinned_memory, kMaxPinnedBytes) {}

Tensor TensorPools::device_tensor(DType dtype, std::vector<std::int64_t> shape) {
  const std::size_t bytes = bytes_in(dtype, shape);
  const std::shared_ptr<void> memory = device_.take(bytes);
  if (!memory) fail_for_room(gpu_, bytes, "a tensor");
  // After taking it: another thread may just have dropped it, while a stream of the host program still reads it.
  PendingWork::on(gpu_.index).wait();
  return {dtype, std::move(shape), memory.get(), memory, Device::cuda(gpu_.index)};
}

Tensor TensorPools::host_tensor(DType dtype, std::vector<std::int64_t> shape) {
  const std::size_t bytes = bytes_in(dtype, shape);
  const std::shared_ptr<void> memory = bytes < Stream::kSmallCopyBytes ? nullptr : pinned_.take(bytes);
  return memory ? Tensor(dtype, std::move(shape), memory.get(), memory) : Tensor(dtype, std::move(shape));
}

Tensor TensorPools::stream_tensor(std::uint64_t stream, DType dtype, std::vector<std::int64_t> shape) {
  Tensor tensor = tensor_from(gpu_, pool_of(stream), dtype, std::move(shape));
  PendingWork::on(gpu_.index).wait();  // As in `device_tensor`.
  return tensor;
}

std::optional<Tensor> TensorPools::pinned_tensor(DType dtype, std::vector<std::int64_t> shape) {
  const std::shared_ptr<void> memory = pinned_.take(bytes_in(dtype, shape));
  if (!memory) return std::nullopt;
  return Tensor(dtype, std::move(shape), memory.get(), memory);
}

std::shared_ptr<void> TensorPools::take_report(std::size_t bytes) {
  if (std::shared_ptr<void> memory = reports_.take(bytes)) return memory;
  return pinned_memory(gpu_, bytes);
}

void TensorPools::trim() {
  for (MemoryPool* pool : {&device_, &pinned_, &reports_}) pool->trim();
  std::unique_lock lock(mutex_);
  const StreamPools pools = by_stream_;
  lock.unlock();
  for (const auto& [stream, pool] : pools) pool->trim();
}

std::shared_ptr<MemoryPool> TensorPools::pool_of(std::uint64_t stream) {
  StreamPools given_up;  // Declared before the lock, since freeing them waits for the GPU.
  const std::lock_guard lock(mutex_);
  if (const auto found = by_stream_.find(stream); found != by_stream_.end()) return found->second;
  if (by_stream_.size() == kMaxStreamPools) given_up.swap(by_stream_);
  return by_stream_.emplace(stream, make_device_pool(gpu_)).first->second;
}

std::shared_ptr<MemoryPool> make_device_pool(const Gpu& gpu) {
  return std::make_shared<MemoryPool>(gpu, try_device_memory, gpu.memory_bytes);
}

Tensor tensor_from(const Gpu& gpu, const std::shared_ptr<MemoryPool>& pool, DType dtype,
                   std::vector<std::int64_t> shape) {
  struct Owner {
    std::shared_ptr<MemoryPool> pool;
    std::shared_ptr<void> memory;
  };
  const std::size_t bytes = bytes_in(dtype, shape);
  const auto owner = std::make_shared<Owner>(Owner{pool, pool->take(bytes)});
  if (!owner->memory) fail_for_room(gpu, bytes, "a tensor");
  return {dtype, std::move(shape), owner->memory.get(), owner, Device::cuda(gpu.index)};
}

}  // namespace steppe::cuda
