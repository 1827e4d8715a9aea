// The wgmma kernel's producers. One thread streams A through its ring of stages by TMA, and another the weights.
#pragma once

#include "sm90_scheduler.cuh"
#include "weight_prefetch.cuh"

namespace steppe {

template <class Config, class Scheduler>
STEPPE_DEVICE void produce_a(const Scheduler& scheduler, const Sm90Pipeline& pipeline, const TensorMap& map,
                             const Control& control) {
  const Sm90Problem& p = scheduler.problem;
  int first_chunk = scheduler.first_load;
  int first_tap_down = p.has_halo ? 0 : take_remainder(first_chunk, p.taps);
  const int first_tap_across = take_remainder(first_tap_down, p.taps_across);
  PipelineState state;
  int has_lapped = 0;
  for (int tile = scheduler.first_tile(); tile < scheduler.end(); tile += scheduler.tile_stride()) {
    const Sm90Work work = scheduler.work_at(tile);
    const int y = work.y * p.strides[0] - p.pads[0];
    const int x = work.x * p.strides[1] - p.pads[1];
    int channel = divide_natural(work.n, p.group_n) * p.group_channels + first_chunk * Config::kTileK;
    const auto fill_stage = [&](auto load) {
      const unsigned full = pipeline.full_a(state.stage);
      if (has_lapped) mbarrier_wait(pipeline.empty_a(state.stage), state.phase ^ 1);
      mbarrier_arrive_expect_tx(full, p.load_bytes);
      load(pipeline.a + state.stage * p.stage_bytes_a, full);
      state.advance(p.stages_a);
      has_lapped |= state.phase;
    };
    if (tile == scheduler.first_tile()) begin_kernel(control);
    if (p.has_halo) {
#pragma unroll 1
      for (int i = 0; i < scheduler.loads; ++i, channel += Config::kTileK)
        fill_stage([&](unsigned to, unsigned full) { tma_load_tile(to, map, {channel, x, y, work.image}, full); });
      continue;
    }
    int down = first_tap_down * p.dilations[0];
    int across = first_tap_across * p.dilations[1];
#pragma unroll 1
    for (int i = 0; i < scheduler.loads; ++i) {
      fill_stage(
          [&](unsigned to, unsigned full) { tma_load_im2col(to, map, channel, x, y, work.image, across, down, full); });
      const bool ends_line = across == p.spans[1];
      const bool ends_chunk = ends_line && down == p.spans[0];
      across = ends_line ? 0 : across + p.dilations[1];
      down = ends_chunk ? 0 : ends_line ? down + p.dilations[0] : down;
      channel += ends_chunk ? Config::kTileK : 0;
    }
  }
}

/// The same from a map of rank 5. From the innermost, the loads go across, down, deeper, and to the next channels.
template <class Config, class Scheduler>
STEPPE_DEVICE void produce_a_of_volume(const Scheduler& scheduler, const Sm90Depth& depth, const Sm90Pipeline& pipeline,
                                       const TensorMap& map, const Control& control) {
  const Sm90Problem& p = scheduler.problem;
  int first_chunk = scheduler.first_load;
  int first_tap_down = p.has_halo ? 0 : take_remainder(first_chunk, p.taps);
  const int first_tap_across = take_remainder(first_tap_down, p.taps_across);
  const int first_tap_deep = take_remainder(first_chunk, depth.taps);
  const int depth_span = (depth.taps.value - 1) * depth.dilation;
  PipelineState state;
  int has_lapped = 0;
  for (int tile = scheduler.first_tile(); tile < scheduler.end(); tile += scheduler.tile_stride()) {
    const Sm90Work work = scheduler.work_at(tile);
    int volume = work.image;
    const int z = take_remainder(volume, depth.planes) * depth.stride - depth.pad;
    const int y = work.y * p.strides[0] - p.pads[0];
    const int x = work.x * p.strides[1] - p.pads[1];
    int channel = divide_natural(work.n, p.group_n) * p.group_channels + first_chunk * Config::kTileK;
    int deep = first_tap_deep * depth.dilation;
    int down = first_tap_down * p.dilations[0];
    int across = first_tap_across * p.dilations[1];
    if (tile == scheduler.first_tile()) begin_kernel(control);
#pragma unroll 1
    for (int i = 0; i < scheduler.loads; ++i) {
      const unsigned full = pipeline.full_a(state.stage);
      const unsigned to = pipeline.a + state.stage * p.stage_bytes_a;
      if (has_lapped) mbarrier_wait(pipeline.empty_a(state.stage), state.phase ^ 1);
      mbarrier_arrive_expect_tx(full, p.load_bytes);
      if (p.has_halo) {
        tma_load_tile(to, map, {channel, x, y, z + deep, volume}, full);
      } else {
        tma_load_im2col(to, map, {channel, x, y, z, volume}, {across, down, deep}, full);
      }
      state.advance(p.stages_a);
      has_lapped |= state.phase;
      const bool ends_line = p.has_halo || across == p.spans[1];
      const bool ends_plane = p.has_halo || (ends_line && down == p.spans[0]);
      const bool ends_chunk = ends_plane && deep == depth_span;
      across = ends_line ? 0 : across + p.dilations[1];
      down = ends_plane ? 0 : ends_line ? down + p.dilations[0] : down;
      deep = ends_chunk ? 0 : ends_plane ? deep + depth.dilation : deep;
      channel += ends_chunk ? Config::kTileK : 0;
    }
  }
}

template <class Config, class Scheduler>
STEPPE_DEVICE void load_resident_b(const Scheduler& scheduler, const Sm90Pipeline& pipeline, const char* from,
                                   long long step_bytes, int bytes) {
  const int steps = scheduler.problem.steps_per_load;
  unsigned to = pipeline.b;
#pragma unroll 1
  for (int stage = 0; stage < scheduler.loads; ++stage) {
    mbarrier_arrive_expect_tx(pipeline.full_b(stage), bytes * steps);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, from += step_bytes, to += Config::kStepBytesB)
      tma_load_bulk(to, from, bytes, pipeline.full_b(stage));
  }
}

/// Constant weights depend on no other kernel, so the first ones load while the kernel before this one still runs.
template <class Config, class Scheduler>
STEPPE_DEVICE void produce_b(const Scheduler& scheduler, const Sm90Pipeline& pipeline, const Control& control) {
  const Sm90Problem& p = scheduler.problem;
  const long long step_bytes = static_cast<long long>(p.padded_n) * Config::kTileKBytes;
  const int steps = scheduler.loads * p.steps_per_load;
  PipelineState state;
  int has_lapped = 0;
  for (int tile = scheduler.first_tile(); tile < scheduler.end(); tile += scheduler.tile_stride()) {
    const Sm90Place place = scheduler.place_of(tile);
    const bool is_shared = scheduler.multicasts() && scheduler.place_of(tile ^ 1).n == place.n;
    const int n = place.n * Config::kTileN;
    const int bytes = min(Config::kTileN, p.padded_n - n) * Config::kTileKBytes;
    const char* from = p.weights + scheduler.first_load * p.steps_per_load * step_bytes +
                       static_cast<long long>(n) * Config::kTileKBytes;
    if (p.is_b_resident) {
      load_resident_b<Config>(scheduler, pipeline, from, step_bytes, bytes);
      break;
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step, from += step_bytes) {
      if (step == p.stages_b && place.m == 0) {
#pragma unroll 1
        for (int later = 0; later < min(steps - step, kMaxStagesB); ++later)
          tma_prefetch_bulk(from + later * step_bytes, bytes);
      }
      const unsigned full = pipeline.full_b(state.stage);
      if (has_lapped) mbarrier_wait(pipeline.empty_b(state.stage), state.phase ^ 1);
      mbarrier_arrive_expect_tx(full, bytes);
      const unsigned to = pipeline.b + state.stage * Config::kStepBytesB;
      if (is_shared) {
        const int own_half = tile % 2 * (bytes / 2);
        tma_multicast_bulk(to + own_half, from + own_half, bytes / 2, full, 0b11);
      } else {
        tma_load_bulk(to, from, bytes, full);
      }
      state.advance(p.stages_b);
      has_lapped |= state.phase;
    }
  }
  prefetch_next_weights(control);
  if (!scheduler.multicasts()) return;
    // The block must outlive the other's last arrivals at its barriers.
#pragma unroll 1
  for (int i = 0; i < p.stages_b; ++i, state.advance(p.stages_b))
    mbarrier_wait(pipeline.empty_b(state.stage), state.phase ^ 1);
}

}  // namespace steppe
