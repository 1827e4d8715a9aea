#pragma once

#include <cstdint>
#include <vector>

#include "cuda/driver/memory_pool.h"
#include "steppe/tensor.h"

namespace steppe::cuda {

/// The process's pools for one GPU; see `per_gpu`. Callers make its context current.
struct TensorPools {
  explicit TensorPools(const Gpu& gpu);

  Tensor device_tensor(DType dtype, std::vector<std::int64_t> shape);
  /// In pinned memory, unless it is small or callers hold too much of that already.
  Tensor host_tensor(DType dtype, std::vector<std::int64_t> shape);

  const Gpu& gpu;
  MemoryPool& device;
  MemoryPool pinned;
};

}  // namespace steppe::cuda
