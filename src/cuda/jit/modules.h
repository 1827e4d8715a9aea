#pragma once

#include <memory>
#include <vector>

#include "cuda/driver/gpu.h"
#include "cuda/jit/kernel_cache.h"

namespace steppe::cuda {

/// One kernel on a GPU, ready to launch. Sessions that need the same source share it.
struct Module {
  /// The kernels of a batch share it.
  std::shared_ptr<const Owned<CUmodule>> handle;
  CUfunction function = nullptr;
  int max_shared_bytes = 0;  ///< Dynamic ones.
};

using Modules = std::vector<std::shared_ptr<const Module>>;

/// A module for each of `sources`, which are distinct.
Modules load_modules(int device, const std::vector<const KernelSource*>& sources, KernelCache& cache);

/// The most blocks of the kernel that a cluster can hold if each needs a multiprocessor to itself: a power of two.
int largest_cluster(const Gpu& gpu, const Module& module);

}  // namespace steppe::cuda
