// For Hopper's matrix kernels.
#pragma once

#include "prelude.cuh"
#include "sm90_intrinsics.cuh"

namespace steppe {

/// The next kernel's blocks may find no room until this one has ended. Its weights can still be on their way.
STEPPE_DEVICE void prefetch_next_weights(const Control& control) {
  const int share = (control.next_weight_bytes / gridDim.x + 127) & ~127U;
  const int bytes = min(share, static_cast<int>(control.next_weight_bytes - blockIdx.x * share));
  if (bytes > 0) tma_prefetch_bulk(static_cast<const char*>(control.next_weights) + blockIdx.x * share, bytes);
}

}  // namespace steppe
