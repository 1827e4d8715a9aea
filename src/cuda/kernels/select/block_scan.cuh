// A running sum over the threads of a block.
#pragma once

#include "prelude.cuh"
#include "select_layout.cuh"

namespace steppe {

/// The sum of `value` over the lanes up to this one.
template <class T>
STEPPE_DEVICE T sum_up_to_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(~0U, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

/// Returns the sum of their last lanes' `own` over the warps before this one, and leaves that over the whole block in
/// `total`. It uses the first `kScanTotals` elements of shared memory.
template <class T, int kWarps = 32>
STEPPE_DEVICE T sum_before_warp(T own, T& total) {
  const int lane = threadIdx.x % 32;
  T* warps = reinterpret_cast<T*>(shared_memory());
  __syncthreads();
  if (lane == 31) warps[threadIdx.x / 32] = own;
  __syncthreads();
  const T of_warp = lane < kWarps ? warps[lane] : 0;
  const T up_to_warp = sum_up_to_lane(of_warp);
  total = __shfl_sync(~0U, up_to_warp, 31);
  return __shfl_sync(~0U, up_to_warp - of_warp, threadIdx.x / 32);
}

/// The same for each thread's `own`, over the threads before this one.
template <class T, int kWarps = 32>
STEPPE_DEVICE T sum_before(T own, T& total) {
  const T in_warp = sum_up_to_lane(own);
  return sum_before_warp<T, kWarps>(in_warp, total) + in_warp - own;
}

}  // namespace steppe
