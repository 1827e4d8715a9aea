#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "cuda/driver/memory_pool.h"
#include "steppe/tensor.h"

namespace steppe::cuda {

/// The process's pools for one GPU; see `per_gpu`. Callers make its context current.
class TensorPools {
 public:
  explicit TensorPools(const Gpu& gpu);

  Tensor device_tensor(DType dtype, std::vector<std::int64_t> shape);
  /// In pinned memory, unless it is small or callers hold too much of that already.
  Tensor host_tensor(DType dtype, std::vector<std::int64_t> shape);
  /// Memory that only one of the caller's streams uses, so that it can be used again with no wait. See `CallerStream`.
  Tensor stream_tensor(std::uint64_t stream, DType dtype, std::vector<std::int64_t> shape);
  /// In pinned memory however small it is, unless callers hold too much of that.
  std::optional<Tensor> pinned_tensor(DType dtype, std::vector<std::int64_t> shape);
  /// Pinned room for a copy of an execution context's reports.
  std::shared_ptr<void> take_report(std::size_t bytes);
  /// Frees what no tensor is using.
  void trim();

 private:
  using StreamPools = std::map<std::uint64_t, std::shared_ptr<MemoryPool>>;

  std::shared_ptr<MemoryPool> pool_of(std::uint64_t stream);

  const Gpu& gpu_;
  MemoryPool& device_;
  MemoryPool pinned_;
  MemoryPool reports_;
  std::mutex mutex_;
  StreamPools by_stream_;
};

/// A pool of GPU memory apart from the process's. Freeing one of its slabs waits for the work that uses it.
std::shared_ptr<MemoryPool> make_device_pool(const Gpu& gpu);
/// The tensor keeps that pool alive.
Tensor tensor_from(const Gpu& gpu, const std::shared_ptr<MemoryPool>& pool, DType dtype,
                   std::vector<std::int64_t> shape);

}  // namespace steppe::cuda
