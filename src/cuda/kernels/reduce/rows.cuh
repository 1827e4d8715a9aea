// Reductions over the threads that share a row.
#pragma once

#include "prelude.cuh"
#include "row_problem.cuh"

namespace steppe {

/// A block is made of teams. In a team, `inner` neighbouring threads take neighbouring items, and each item has `group`
/// threads. Both are powers of two, and `inner` is at most a warp.
struct Team {
  int inner;
  int group;

  STEPPE_DEVICE int member() const { return threadIdx.x / inner & (group - 1); }

  template <class Index>
  STEPPE_DEVICE Index item() const {
    const unsigned size = inner * group;
    return (static_cast<Index>(blockIdx.x) * (blockDim.x / size) + threadIdx.x / size) * inner + threadIdx.x % inner;
  }

  /// Every thread of the group gets the same bits. Each call in a kernel has its own `slot` of shared memory.
  template <class T, class Combine>
  STEPPE_DEVICE T reduce(T value, int slot, Combine combine) const {
    const int size = inner * group;
    value = across_lanes(value, size, combine);
    if (size <= 32) return value;
    const int lane = threadIdx.x % 32;
    const int warps = size / 32;
    T* totals = reinterpret_cast<T*>(shared_memory() + slot * row_slot_bytes(blockDim.x, inner));
    if (lane < inner) totals[threadIdx.x / 32 * inner + lane] = value;
    __syncthreads();
    totals += threadIdx.x / size * warps * inner;
    value = totals[lane & (warps * inner - 1)];
    for (int i = lane + 32; i < warps * inner; i += 32) value = combine(value, totals[i]);
    return across_lanes(value, warps * inner, combine);
  }

 private:
  template <class T, class Combine>
  STEPPE_DEVICE T across_lanes(T value, int lanes, Combine combine) const {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance >= inner && distance < lanes)
        value = combine(value, static_cast<T>(__shfl_xor_sync(~0U, +value, distance)));
    }
    return value;
  }
};

}  // namespace steppe
