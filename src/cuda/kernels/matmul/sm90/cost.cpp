#include "cuda/kernels/matmul/sm90/cost.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda::sm90 {
namespace {

// What one multiprocessor moves in a thousand cycles.
constexpr double kLoadedBytes = 48000;
constexpr double kEpilogueBytes = 24000;
/// A large tile's partial sums overwrite the stages, so its cluster first waits for all its products. The fitted times
/// have no such split: this is what a product of 1920 x 512 x 2176 took on an H200, beyond their estimate.
constexpr double kLargeSplitKMicroseconds = 3.5;
/// Nor have they a prologue. This is an estimate of its fence and barrier, and again of 64 rows of 128 bytes.
constexpr double kPrologueMicroseconds = 0.1;

/// Times are in thousands of cycles. Terms are for the busiest multiprocessor, unless they say "mean". A wave is one
/// work item of each resident block. Nothing hides the latencies of a block that is "exposed": alone on its
/// multiprocessor.
struct CostTerms {
  double mma_time;
  double epilogue_time;
  double exposed_epilogue_time;
  double mean_load_time;
  double mean_mma_time;
  double im2col_kilorows;
  double waves;
  double steps;
  double exposed_steps;
  /// Trips round the rings of stages.
  double laps_of_a;
  double laps_of_b;
  /// In sixteens for each thread, over all waves.
  double accumulators;
  double mean_partial_sums;
  double split_k_width;
  /// 1 if the next kernel's blocks cannot start beside these.
  double delays_next_kernel;
  double mean_shared_memory_share;
  double resident_blocks;
  double split_k_extra_waves;
  double halo_steps_with_streamed_b;
  double exposed_loads;
};

struct CostWeight {
  std::string_view name;
  double CostTerms::*term;
  double microseconds;
};

constexpr std::array kCostWeights{
#include "cuda/kernels/matmul/sm90/cost_weights.inc"
};
static_assert(kCostWeights.size() * sizeof(double) == sizeof(CostTerms));

/// A cluster lies within one group of multiprocessors (a GPC), and the groups' sizes are uneven.
int usable_multiprocessors(const Card& card, int cluster) {
  return cluster <= 2 ? card.multiprocessors : std::max(card.multiprocessors * 10 / 11 / cluster, 1) * cluster;
}

CostTerms terms_of(const ProblemShape& shape, const Sm90Tile& tile, const Schedule& s, const Card& card) {
  const int shared_bytes_per_sm = card.chip->shared_bytes_per_sm();
  const bool splits_k = s.split_k() > 1;
  const auto loads = static_cast<double>(divide_up(s.loads(shape), s.split_k()));
  const double steps = loads * s.steps_per_load(shape);
  const int usable = usable_multiprocessors(card, s.split_k());
  const int occupancy =
      std::min(tile.blocks_per_sm(), shared_bytes_per_sm / (s.shared_bytes + kSharedReservedPerBlock));
  const auto items = static_cast<double>(divide_up(s.work_items(), usable));
  const double mean_items = static_cast<double>(s.work_items()) / card.multiprocessors;
  const auto waves = static_cast<double>(divide_up(s.work_items(), std::min(s.blocks, occupancy * usable)));
  const bool is_exposed = items <= waves;

  // An instruction is bound by the tensor cores, or when narrow by reading shared memory.
  const double mma_cycles = std::max(tile.tile_n / 2.0, 16 + tile.tile_n / 4.0);
  const double step_cycles =
      static_cast<double>(shape.tile_k_bytes) / kMmaKBytes * tile.warpgroups * tile.mmas_m * mma_cycles;
  // The first weights arrive while the kernel before still runs.
  const double stage_bytes_b = tile.tile_n * shape.tile_k_bytes;
  const double streamed_steps_b = s.is_b_resident ? 0 : steps - std::min<double>(steps, s.stages_b) / waves;
  const double loaded_bytes = loads * s.load_bytes + streamed_steps_b * stage_bytes_b;
  const double epilogue_time =
      items * tile.tile_m() * tile.tile_n * shape.epilogue_bytes / s.split_k() / kEpilogueBytes;
  const bool fills_sm = s.shared_bytes > shared_bytes_per_sm / 2 - kSharedReservedPerBlock || tile.warpgroups > 1;
  return {.mma_time = items * steps * step_cycles / 1000,
          .epilogue_time = epilogue_time,
          .exposed_epilogue_time = is_exposed ? epilogue_time : 0,
          .mean_load_time = mean_items * loaded_bytes / kLoadedBytes,
          .mean_mma_time = mean_items * steps * step_cycles / 1000,
          .im2col_kilorows = s.has_halo ? 0 : items * loads * tile.tile_m() / 1000,
          .waves = waves,
          .steps = waves * steps,
          .exposed_steps = is_exposed ? waves * steps : 0,
          .laps_of_a = waves * loads / s.stages_a,
          .laps_of_b = s.is_b_resident ? 0 : waves * steps / s.stages_b,
          .accumulators = waves * tile.accumulators() / 16,
          .mean_partial_sums = splits_k ? s.split_k() * mean_items : 0,
          .split_k_width = splits_k ? tile.warpgroups * tile.accumulators() / 16.0 : 0,
          .delays_next_kernel = fills_sm ? 1.0 : 0,
          .mean_shared_memory_share = std::min<double>(mean_items, occupancy) * s.shared_bytes / shared_bytes_per_sm,
          .resident_blocks = std::min<double>(items, occupancy),
          .split_k_extra_waves = splits_k ? waves - 1 : 0,
          .halo_steps_with_streamed_b = s.is_b_resident || s.steps_per_load(shape) == 1 ? 0 : waves * steps,
          .exposed_loads = is_exposed ? waves * loads : 0};
}

}  // namespace

double cost_of(const ProblemShape& shape, const Sm90Tile& tile, const Schedule& schedule, const Card& card) {
  const CostTerms terms = terms_of(shape, tile, schedule, card);
  double cost = tile.is_large() && schedule.split_k() > 1 ? kLargeSplitKMicroseconds : 0;
  if (shape.has_prologue) cost += terms.steps * kPrologueMicroseconds * (1 + tile.mmas_m * shape.tile_k_bytes / 128.0);
  for (const CostWeight& weight : kCostWeights) cost += terms.*weight.term * weight.microseconds;
  return cost;
}

std::string describe(const ProblemShape& shape, const Sm90Tile& tile, const Schedule& s, const Card& card) {
  std::string text = fmt::format("{}x{}x{} k{}x{}/{} c{}x{} n{} e{}+{} | {}x{}x{} {} split{} stages{}+{}{} |",
                                 shape.batch, shape.extents[0], shape.extents[1], shape.taps[0], shape.taps[1],
                                 shape.strides[0], shape.chunks, shape.tile_k_bytes, shape.n, shape.element_bytes,
                                 shape.epilogue_bytes, tile.warpgroups, tile.mmas_m * kWgmmaM, tile.tile_n,
                                 s.has_halo ? fmt::format("box{}", fmt::join(s.box.tile, "x")) : "im2col", s.split_k(),
                                 s.stages_a, s.stages_b, s.is_b_resident ? "resident" : "");
  const CostTerms terms = terms_of(shape, tile, s, card);
  for (const CostWeight& weight : kCostWeights) text += fmt::format(" {}={:.4g}", weight.name, terms.*weight.term);
  return text;
}

}  // namespace steppe::cuda::sm90
