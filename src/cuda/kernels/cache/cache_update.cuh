// Computes a few tensors side by side. Of a cache that lies where its past does, it computes only what changes.
#pragma once

#include "cache_problem.cuh"
#include "prelude.cuh"

namespace steppe {

/// `First` gives the first fresh place, and `Store` computes and stores a vector.
template <class First, class Store, class Arguments>
STEPPE_DEVICE void update_cache(const Arguments& args, const CachePart& part) {
  using Index = typename Arguments::Index;
  const Int64 thread = static_cast<Int64>(blockIdx.x - part.first_block) * kCacheThreads + threadIdx.x;
  Index outer = thread < part.threads ? thread : 0;
  const int vector = take_remainder(outer, part.vectors);
  const int inner = take_remainder(outer, part.inner);
  Int64 place = take_remainder(outer, part.span);
  Int64 end = part.places;
  begin_kernel(args.control);
  if (part.is_in_place) {
    Int64 first[1];
    evaluate<First>(args, outer, 0, 0, first);
    const Int64 start = min(max(first[0], -static_cast<Int64>(part.fresh)), end);
    end = max(start + part.fresh, static_cast<Int64>(part.cleared_end));
    if (!part.is_circular) end = min(end, static_cast<Int64>(part.places));
    place += max(start, Int64{0});
  }
#pragma unroll 1
  for (; thread < part.threads && place < end; place += part.span.value) {
    const Index wrapped = place < part.places ? place : place - part.places;
    float unused[1];
    evaluate<Store>(args, outer, wrapped * part.inner.value + inner, vector, unused);
  }
  end_kernel(args.control);
}

}  // namespace steppe
