// A running sum over the threads of a block.
#pragma once

#include "prelude.cuh"
#include "select_layout.cuh"

namespace steppe {

/// Returns the sum of `own` over the threads before this one, and leaves that over the whole block in `total`.
/// It uses the first `kScanTotals` elements of shared memory.
template <class T, int kWarps = 32>
STEPPE_DEVICE T sum_before(T own, T& total) {
  const int lane = threadIdx.x % 32;
  const auto running = [&](T value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const T before = __shfl_up_sync(~0U, value, distance);
      if (lane >= distance) value += before;
    }
    return value;
  };
  T* warps = reinterpret_cast<T*>(shared_memory());
  const T in_warp = running(own);
  __syncthreads();
  if (lane == 31) warps[threadIdx.x / 32] = in_warp;
  __syncthreads();
  const T of_warp = lane < kWarps ? warps[lane] : 0;
  const T up_to_warp = running(of_warp);
  total = __shfl_sync(~0U, up_to_warp, 31);
  return __shfl_sync(~0U, up_to_warp - of_warp, threadIdx.x / 32) + in_warp - own;
}

}  // namespace steppe
