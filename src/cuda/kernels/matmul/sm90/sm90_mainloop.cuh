// The wgmma kernel's main loop, which a consumer warpgroup runs once for each tile.
#pragma once

#include "sm90_pipeline.cuh"

namespace steppe {

template <class Config>
class Sm90Mainloop {
 public:
  using Accumulators = typename Config::Accumulators;

  STEPPE_DEVICE Sm90Mainloop(const Sm90Problem& problem, const Sm90Pipeline& pipeline, int warpgroup)
      : p_(problem),
        pipeline_(pipeline),
        first_a_(descriptor_start(pipeline.a + warpgroup * kMmasM * (kWgmmaM / 8) * problem.stride_byte_offset)),
        first_b_(descriptor_start(pipeline.b)) {}

  /// A whole tile. The tensor cores idle while a lone warpgroup does anything else, so each kind of problem has its own
  /// short loop.
  STEPPE_DEVICE void accumulate(Accumulators& sums, int loads) {
    begin(sums);
    if (p_.steps_per_load == 1) {
      take_single_steps(sums, loads, [&] { await_stages(); });
    } else if (p_.is_b_resident) {
      unsigned b = first_b_ + (Config::kPromotes ? b_.stage * p_.steps_per_load * kStepB : 0);
#pragma unroll 1
      do {
        await_stages();
        for_each_tap(stage_a(), [&](unsigned a) {
          multiply_step(sums, a, b);
          b += kStepB;
        });
        release(empty());
        a_.advance(p_.stages_a);
        b_.advance(p_.stages_b, 0);
      } while (--loads > 0);
    } else {
#pragma unroll 1
      do {
        mbarrier_wait(pipeline_.full_a(a_.stage), a_.phase);
        for_each_tap(stage_a(), [&](unsigned a) {
          const unsigned b = stage_b();
          const unsigned next = pipeline_.empty_b_for(lane(), b_.stage);
          mbarrier_wait(pipeline_.full_b(b_.stage), b_.phase);
          b_.advance(p_.stages_b);
          multiply_step(sums, a, b);
          release(next);
        });
        if (lane() == 0) spent_ = pipeline_.empty_a(a_.stage);
        a_.advance(p_.stages_a);
      } while (--loads > 0);
    }
    end(sums);
  }

  /// The same for one tap, where `prologue` rewrites each stage of A first.
  template <class Prologue>
  STEPPE_DEVICE void accumulate(Accumulators& sums, int loads, Prologue prologue) {
    begin(sums);
    take_single_steps(sums, loads, [&] {
      await_stages();
      prologue.rewrite(a_.stage);
    });
    end(sums);
  }

  /// The same in stretches of about `kPromotedDepth`, each of which starts from zero and is added in full precision.
  STEPPE_DEVICE void accumulate_promoting(Accumulators& sums, int loads) {
    const int stretch = max(divide_natural(kPromotedDepth / Config::kTileK, p_.steps_per_load), 1);
#pragma unroll 1
    for (; loads > 0; loads -= stretch) {
      Accumulators part = {};
      accumulate(part, min(loads, stretch));
#pragma unroll
      for (int i = 0; i < kMmasM * Config::kTileN / 2; ++i)
        sums[i % kMmasM][i / kMmasM] += part[i % kMmasM][i / kMmasM];
    }
  }

  // The same a step at a time, for a caller with other work to do between them. With a halo, B must be streamed.

  /// Two warpgroups take turns at the tensor cores. Left alone they would keep step, and do their other work together.
  static STEPPE_DEVICE void start_turns(int warpgroup) {
    if (warpgroup == 1) pass_turn(warpgroup);
  }
  static STEPPE_DEVICE void end_turns(int warpgroup) {
    if (warpgroup == 0) await_turn(warpgroup);
  }

  STEPPE_DEVICE void begin(Accumulators& sums) {
    spent_ = pipeline_.ignored(lane());
    tap_ = {0, p_.taps_across.value, p_.steps_per_load};
    fence_all(sums);
  }

  STEPPE_DEVICE void step(Accumulators& sums, int warpgroup) {
    const unsigned a = stage_a() + tap_.shift;
    const unsigned b = stage_b();
    const bool ends_load = --tap_.left == 0;
    const bool ends_line = --tap_.left_across == 0;
    const unsigned next = ends_load ? empty() : pipeline_.empty_b_for(lane(), b_.stage);
    await_stages();
    await_turn(warpgroup);
    multiply_step(sums, a, b);
    pass_turn(warpgroup);
    b_.advance(p_.stages_b, 1 - p_.is_b_resident);
    tap_.shift += p_.tap_shifts[1] + (ends_line ? p_.tap_shifts[0] : 0);
    if (ends_line) tap_.left_across = p_.taps_across.value;
    if (ends_load) {
      a_.advance(p_.stages_a);
      tap_ = {0, p_.taps_across.value, p_.steps_per_load};
    }
    release(next);
  }

  STEPPE_DEVICE void end(Accumulators& sums) {
    wgmma_wait<0>();
    fence_all(sums);
    arrive_at_spent();
  }

 private:
  static constexpr int kMmasM = Config::kMmasM;
  /// In a descriptor's units.
  static constexpr int kStepB = Config::kStepBytesB >> 4;

  static STEPPE_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  STEPPE_DEVICE unsigned stage_a() const { return first_a_ + a_.stage * (p_.stage_bytes_a >> 4); }
  STEPPE_DEVICE unsigned stage_b() const { return first_b_ + b_.stage * kStepB; }

  static STEPPE_DEVICE void await_turn(int warpgroup) { named_barrier_sync(1 + warpgroup, 2 * kWarpgroupSize); }
  static STEPPE_DEVICE void pass_turn(int warpgroup) { named_barrier_arrive(2 - warpgroup, 2 * kWarpgroupSize); }

  static STEPPE_DEVICE void fence_all(Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < kMmasM * Config::kTileN / 2; ++i)
      fence_accumulator(sums[i / (Config::kTileN / 2)][i % (Config::kTileN / 2)]);
  }

  STEPPE_DEVICE void await_stages() const {
    mbarrier_wait_both(pipeline_.full_a(a_.stage), a_.phase, pipeline_.full_b(b_.stage), b_.phase);
  }

  STEPPE_DEVICE unsigned empty() const { return pipeline_.empty_for(lane(), a_.stage, b_.stage); }

  /// Where each stage of A serves one step. `await` returns when the current stages are ready.
  template <class Await>
  STEPPE_DEVICE void take_single_steps(Accumulators& sums, int loads, Await await) {
#pragma unroll 1
    do {
      const unsigned a = stage_a();
      const unsigned b = stage_b();
      const unsigned next = empty();
      await();
      a_.advance(p_.stages_a);
      b_.advance(p_.stages_b, 1 - p_.is_b_resident);
      multiply_step(sums, a, b);
      release(next);
    } while (--loads > 0);
  }

  /// A stage is free once the products after its own have been issued, and its own have ended.
  STEPPE_DEVICE void release(unsigned next) {
    wgmma_wait<1>();
    arrive_at_spent();
    spent_ = next;
  }

  STEPPE_DEVICE void arrive_at_spent() const {
    if (lane() < 2) mbarrier_arrive(spent_);
    if constexpr (Config::kIsLarge) mbarrier_arrive_in_peer_if(lane() == 2 && p_.multicasts, spent_, ~blockIdx.x % 2);
  }

  STEPPE_DEVICE void multiply_step(Accumulators& sums, unsigned a, unsigned b) const {
    // Eight strides of 8 rows each, in units of 16 bytes.
    const int mma_stride = p_.stride_byte_offset >> 1;
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < Config::kTileKBytes >> 4; k += kMmaKBytes >> 4) {
#pragma unroll
      for (int i = 0; i < kMmasM; ++i) {
        wgmma<Config::kType, Config::kTileN>(
            sums[i], matrix_descriptor<Config::kTileKBytes>(a + i * mma_stride + k, p_.stride_byte_offset),
            matrix_descriptor<Config::kTileKBytes>(b + k, 8 * Config::kTileKBytes));
      }
    }
    wgmma_commit();
  }

  /// A tap reads the stage from a later pixel on. The swizzle follows the address, so any row may be the first.
  template <class Visit>
  STEPPE_DEVICE void for_each_tap(unsigned a, Visit visit) const {
    int down = p_.taps_down;
#pragma unroll 1
    do {
      int across = p_.taps_across.value;
#pragma unroll 1
      do {
        visit(a);
        a += p_.tap_shifts[1];
      } while (--across > 0);
      a += p_.tap_shifts[0];
    } while (--down > 0);
  }

  const Sm90Problem& p_;
  const Sm90Pipeline& pipeline_;
  PipelineState a_;
  PipelineState b_;
  unsigned first_a_;
  unsigned first_b_;
  /// The barrier at which this lane arrives next.
  unsigned spent_ = 0;
  /// Where `step` is among the taps of a stage of A.
  struct {
    int shift;
    int left_across;
    int left;
  } tap_{};
};

}  // namespace steppe
