// Compaction, and what it shares with the other kernel whose result has a count.
#pragma once

#include "block_scan.cuh"

namespace steppe {

template <class Arguments>
STEPPE_DEVICE void publish_count(const Arguments& args, long long count) {
  *args.problem.count = args.control.counts[args.problem.symbol] = count;
}

/// The sum of the first `count` of `counts`.
template <class Index, class T>
STEPPE_DEVICE Index sum_of_first(const T* counts, Index count) {
  Index own = 0;
  for (Index i = threadIdx.x; i < count; i += kSelectionBlock) own += counts[i];
  Index total = 0;
  if (count > 0) sum_before(own, total);
  return total;
}

/// Each block takes a stretch of the mask. In phase 0, which one block alone can do without, it only counts.
template <class Arguments, class Extents, class Mask, class Result>
STEPPE_DEVICE void compact_mask(const Arguments& args) {
  using Index = typename Arguments::Index;
  constexpr int kEach = kCompactedPerThread;
  begin_kernel(args.control);
  const Index length = measure<Extents, 1>(args).values[0];
  const Index stretch = (length + gridDim.x - 1) / gridDim.x;
  const Index end = min(length, stretch * static_cast<Index>(blockIdx.x + 1));
  auto* counts = reinterpret_cast<Index*>(args.problem.scratch);
  const bool writes = args.control.phase == 1;
  Index found = writes ? sum_of_first<Index>(counts, blockIdx.x) : 0;
  for (Index start = stretch * blockIdx.x; start < end; start += kEach * kSelectionBlock) {
    // A warp's lanes take neighbours, so that its loads and stores are coalesced.
    const int lane = threadIdx.x % kWarpSize;
    const Index first = start + kEach * (threadIdx.x - lane) + lane;
    bool is_set[kEach][1];
    unsigned found_by[kEach];
    int in_warp = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) evaluate<Mask>(args, 0, 0, min(first + i * kWarpSize, end - 1), is_set[i]);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      found_by[i] = __ballot_sync(~0U, is_set[i][0] &= first + i * kWarpSize < end);
      in_warp += __popc(found_by[i]);
    }
    int total = 0;
    Index next = found + sum_before_warp(in_warp, total);
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      long long place[] = {first + i * kWarpSize};
      if (writes && is_set[i][0]) evaluate<Result>(args, 0, 0, next + __popc(found_by[i] & ((1U << lane) - 1)), place);
      next += __popc(found_by[i]);
    }
    found += total;
  }
  if (threadIdx.x == 0 && !writes) counts[blockIdx.x] = found;
  if (threadIdx.x == 0 && writes && blockIdx.x == gridDim.x - 1) publish_count(args, found);
  end_kernel(args.control);
}

}  // namespace steppe
