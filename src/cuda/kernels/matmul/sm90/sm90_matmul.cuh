// Convolutions and products with packed weights on sm_90a. The kernel is warp-specialised: two producers load by TMA,
// and the consumer warpgroups multiply and then run the epilogue.
#pragma once

#include "sm90_deferred_epilogue.cuh"
#include "sm90_epilogue.cuh"
#include "sm90_mainloop.cuh"
#include "sm90_producer.cuh"
#include "sm90_prologue.cuh"

namespace steppe {

template <class Config, class Prologue, class Addends, class Epilogue, class Arguments, class Scheduler>
STEPPE_DEVICE void consume(const Arguments& args, const Scheduler& scheduler, const Sm90Pipeline& pipeline,
                           const Sm90SplitK<Config>& split_k, int warp) {
  constexpr bool kHasPrologue = !math::kSame<Prologue, void>;
  constexpr int kBusyRegisters = kHasPrologue ? kPrologueRegisters : 0;
  Sm90Mainloop<Config> mainloop(args.problem, pipeline, warp / 4);
#pragma unroll 1
  for (int tile = scheduler.first_tile(); tile < scheduler.end(); tile += scheduler.tile_stride()) {
    Sm90Epilogue<Config, Arguments, Addends, Epilogue, kBusyRegisters> epilogue(args, {scheduler, tile, warp}, split_k);
    typename Config::Accumulators sums = {};
    epilogue.prefetch(sums, tile == scheduler.first_tile());
    if constexpr (kHasPrologue) {
      mainloop.accumulate(sums, scheduler.loads,
                          Sm90Prologue<Config, Arguments, Prologue>(args, scheduler, tile, pipeline, warp / 4));
    } else if constexpr (Config::kPromotes) {
      mainloop.accumulate_promoting(sums, scheduler.loads);
    } else {
      mainloop.accumulate(sums, scheduler.loads);
    }
    if constexpr (Config::kAllowsSplitK) {
      if (scheduler.log_split_k > 0) split_k.opaque().reduce(sums, args.problem, pipeline);
    }
    epilogue.store(sums);
  }
  end_kernel(args.control);
}

/// The same with a deferred epilogue. A last trip has no tile of its own, and stores the one before.
template <class Config, class Epilogue, class Arguments, class Scheduler>
STEPPE_DEVICE void consume_deferring(const Arguments& args, const Scheduler& scheduler, const Sm90Pipeline& pipeline,
                                     const Sm90SplitK<Config>& split_k, int warp) {
  Sm90Mainloop<Config> mainloop(args.problem, pipeline, warp / 4);
  Epilogue epilogue(args, {scheduler, scheduler.first_tile(), warp}, split_k);
  begin_kernel(args.control);
  mainloop.start_turns(warp / 4);
#pragma unroll 1
  for (int tile = scheduler.first_tile();; tile += scheduler.tile_stride()) {
    const bool has_tile = tile < scheduler.end();
    const int steps = has_tile ? scheduler.loads * args.problem.steps_per_load : 0;
    const Sm90Fragment<Config> fragment(scheduler, tile, warp);
    typename Config::Accumulators sums = {};
    mainloop.begin(sums);
#pragma unroll
    for (int unit = 0; unit < Epilogue::kHeldUnits; ++unit) {
      if (unit < steps) mainloop.step(sums, warp / 4);
      if (tile != scheduler.first_tile()) epilogue.store_held(unit);
    }
    if (!has_tile) break;
#pragma unroll 1
    for (int step = Epilogue::kHeldUnits; step < steps; ++step) mainloop.step(sums, warp / 4);
    epilogue.fetch_columns(fragment);
    mainloop.end(sums);
    if constexpr (Config::kAllowsSplitK) {
      if (scheduler.log_split_k > 0) split_k.opaque().reduce(sums, args.problem, pipeline);
    }
    epilogue.hold(fragment, sums);
  }
  mainloop.end_turns(warp / 4);
  end_kernel(args.control);
}

/// `map` lies in the kernel's parameter, where it needs no fence, even if `args` lies in global memory.
template <class Config, class Extents, class Addends, class Epilogue, class Operands, class Arguments>
STEPPE_DEVICE void sm90_matmul(const Arguments& args, const TensorMap& map) {
  constexpr int kConsumers = Config::kConsumerThreads;
  const Sm90Problem& problem = args.problem;
  const Sm90Pipeline pipeline(problem);
  Sm90Scheduler<Config, Extents::kIsCounted> scheduler(problem);
  if (threadIdx.x == kConsumers) prefetch_tensor_map(map);
  pipeline.initialise(kConsumers / kWarpSize, scheduler.multicasts(), 1 << scheduler.log_split_k);
  __syncthreads();
  if (scheduler.log_split_k > 0 || scheduler.multicasts()) cluster_arrive();
  if constexpr (Extents::kIsCounted) {
    begin_kernel(args.control);
    scheduler.limit_rows(warp_uniform(measure<Extents, 1>(args).values[0]));
  }
  // The shuffle proves the branch uniform. Without that proof, ptxas waits for each wgmma before the next.
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp >= kConsumers / kWarpSize) {
    if constexpr (Config::kReallocatesRegisters) setmaxnreg_dec<40>();
    // Under racecheck, a cluster's barrier opens only once each thread has waited for it or ended. A producer that
    // refills its ring cannot end before the consumers have passed it.
    if (scheduler.log_split_k > 0 && (scheduler.loads > problem.stages_a || !problem.is_b_resident)) cluster_wait();
    if (scheduler.multicasts()) cluster_wait();
    if constexpr (Operands::kIsVolume) {
      if (threadIdx.x == kConsumers) produce_a_of_volume<Config>(scheduler, args.depth, pipeline, map, args.control);
    } else {
      if (threadIdx.x == kConsumers) produce_a<Config>(scheduler, pipeline, map, args.control);
    }
    if (Operands::kAwaitsWeights && threadIdx.x == kConsumers + kWarpSize) begin_kernel(args.control);
    if (threadIdx.x == kConsumers + kWarpSize) produce_b<Config>(scheduler, pipeline, args.control);
  } else {
    if constexpr (Config::kReallocatesRegisters) setmaxnreg_inc<Config::kConsumerRegisters>();
    using Deferred = typename Sm90Deferring<Config, Arguments, Addends, Epilogue>::Type;
    const bool splits_k = scheduler.log_split_k > 0;
    const Sm90SplitK<Config> split_k(scheduler.log_split_k, scheduler.split, warp);
    if (splits_k && threadIdx.x == 0 && scheduler.first_tile() < scheduler.tiles) split_k.expect_parts(pipeline);
    if (splits_k || scheduler.multicasts()) cluster_wait();
    if constexpr (Config::kDefersEpilogue && Deferred::kIsPossible && !kIsLong<Epilogue>) {
      consume_deferring<Config, Deferred>(args, scheduler, pipeline, split_k, warp);
    } else {
      consume<Config, typename Operands::Prologue, Addends, Epilogue>(args, scheduler, pipeline, split_k, warp);
    }
  }
}

}  // namespace steppe
