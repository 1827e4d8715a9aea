// Matrix products on any chip: by mma.sync, or in exact float32. Generated code loads both operands, so they may be any
// views, as a convolution's windows are.
#pragma once

#include "sm80_epilogue.cuh"
#include "sm80_fma_mainloop.cuh"
#include "sm80_mainloop.cuh"

namespace steppe {

template <class Config, class Extents, class LoaderA, class LoaderB, class Epilogue, bool kIsStaged = false,
          class Arguments>
STEPPE_DEVICE void sm80_matmul(const Arguments& args) {
  using Index = typename Arguments::Index;
  const Sm80Work<Config, Index> work(args.problem, block_in_order(args.control));
  typename Config::Accumulators sums = {};
  begin_kernel(args.control);
  const Index rows = measure<Extents, 1>(args).values[0];
  if (Extents::kIsCounted && work.m >= rows) return end_kernel(args.control);
  if constexpr (Config::kUsesTensorCores) {
    Sm80Mainloop<Config, Arguments, LoaderA, LoaderB>::run(args, work, rows, sums);
  } else {
    Sm80FmaMainloop<Config, Arguments, LoaderA, LoaderB>::run(args, work, rows, sums);
  }
  Sm80Epilogue<Config, Arguments, Epilogue, kIsStaged>::run(args, work, rows, sums);
  end_kernel(args.control);
}

}  // namespace steppe
