// What Steppe asks about a stream that it did not make. Callers make the GPU's context current.
#pragma once

#include <cstdint>

#include "cuda/driver/gpu.h"

namespace steppe::cuda {

struct CallerStream {
  CUstream handle = nullptr;
  /// Never 0. Unlike a handle, it passes to no later stream, and tells the threads' own default streams apart.
  std::uint64_t id = 0;
};

/// Fails if the stream can take no work, as when its capture has been spoiled.
bool is_capturing(CUstream stream);

/// Fails if the stream is not one of this GPU's. It must not be capturing, since these questions would spoil that.
CallerStream identify(const Gpu& gpu, CUstream stream);

}  // namespace steppe::cuda
