// Copies tensors of one shape into rows that lie further apart. The grid has a row for each tensor.
#pragma once

#include "cache_problem.cuh"
#include "prelude.cuh"

namespace steppe {

template <class Arguments>
STEPPE_DEVICE void copy_rows(const Arguments& args) {
  const CopyProblem& p = args.problem;
  const auto* from = static_cast<const unsigned*>(p.from[blockIdx.y]);
  auto* to = static_cast<unsigned*>(p.to[blockIdx.y]);
  const Int64 first = static_cast<Int64>(blockIdx.x) * kCopyThreads * kCopiedAtOnce + threadIdx.x;
  begin_kernel(args.control);
  Vector<unsigned, 4> vectors[kCopiedAtOnce];
#pragma unroll
  for (int i = 0; i < kCopiedAtOnce; ++i) {
    const Int64 at = first + i * kCopyThreads;
    vectors[i] = load<4, false>(from + 4 * at, at < p.vectors);
  }
#pragma unroll
  for (int i = 0; i < kCopiedAtOnce; ++i) {
    const Int64 at = first + i * kCopyThreads;
    store_if(at < p.vectors, to + 4 * (at + divide_natural(static_cast<int>(at), p.length) * p.gap), vectors[i].words);
  }
  end_kernel(args.control);
}

}  // namespace steppe
