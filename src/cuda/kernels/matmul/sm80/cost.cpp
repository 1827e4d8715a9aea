#include "cuda/kernels/matmul/sm80/cost.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <limits>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda::sm80 {
namespace {

constexpr std::array kSplitCounts{1, 2, 3, 4, 6, 8, 12, 16, 20, 24, 28, 32, 44, kMostSplits};

// In cycles of one multiprocessor. An H200 showed the first three, and the two for splits are estimates.
constexpr double kStageLatency = 60;
constexpr double kBlockLatency = 4000;
/// A shorter kernel gains more from starting early than from an even spread.
constexpr double kCyclesWorthSpreading = 15000;
constexpr double kSecondLaunch = 4000;
constexpr double kCyclesPerPartialSum = 0.35;
/// An estimate, of a block's start and epilogue, for all waves but the last.
constexpr double kShareHiddenByOtherBlocks = 0.4;
/// Issue slots for each multiply-add, loads and addresses included.
constexpr double kSlotsPerFma = 1.5;

std::string key_of(const Sm80Tile& tile, const OperandTraits& operand) {
  return fmt::format("{} {}", first_as_fast_as(operand).name, name_of(tile));
}

/// The weights that follow from the chip's row in the table.
CostVector usual_weights(const Sm80Tile& tile, const OperandTraits& operand, const Card& card) {
  const Chip& chip = *card.rates;
  const double tile_k = static_cast<double>(tile.tile_k_bytes()) / operand.bytes();
  const double multiply_adds_per_cycle = operand.uses_tensor_cores()
                                             ? chip.mma_sync_flops * operand.tensor_rate_on(chip) / 2
                                             : chip.fma_flops / 2.0 / kSlotsPerFma;
  const double math = tile.tile_m() * tile.tile_n() * tile_k / multiply_adds_per_cycle;
  const bool has_whole_lines = tile.tile_k_bytes() >= Sm80Tile::kWideSlice;
  const double global_loads =
      tile.stage_bytes() / (has_whole_lines ? chip.l2_bytes_of_whole_lines : chip.l2_bytes_of_half_lines);
  const double shared_loads =
      tile.threads() * (static_cast<double>(tile.slice_k_bytes) / Sm80Tile::kNarrowSlice) *
      (operand.uses_tensor_cores() ? (2 * tile.mmas_m + tile.mmas_n) / 8.0 : tile.mmas_m + tile.mmas_n);
  // The three overlap only in part, and a block's latencies hide only behind other blocks.
  const double stage = std::max({math, global_loads, shared_loads}) + 0.15 * (math + global_loads + shared_loads);
  const double epilogue = tile.tile_m() * tile.tile_n() * tile.warps_k / 8.0;
  CostVector weights{};
  weights[kDepthOfBusiestSm] = stage / tile_k;
  weights[kDepthOfWaves] = kStageLatency / tile_k;
  const double hidden = operand.uses_tensor_cores() && occupancy_of(tile, card) > 1 ? kShareHiddenByOtherBlocks : 0;
  weights[kBlocksOfBusiestSm] = epilogue * (1 - hidden);
  weights[kWaves] = kBlockLatency * (1 - hidden);
  weights[kLaunch] = (epilogue + kBlockLatency) * hidden;
  weights[kIsSplit] = kSecondLaunch;
  weights[kPartialSumsPerSm] = kCyclesPerPartialSum;
  return weights;
}

}  // namespace

std::int64_t ProblemShape::tiles(const Sm80Tile& tile) const {
  return batch * divide_up(m, tile.tile_m()) * divide_up(n, tile.tile_n());
}

CostModel::CostModel(std::vector<Sm80Tile> tiles, const OperandTraits& operand, const Card& card)
    : tiles_(std::move(tiles)), operand_(operand), card_(card) {
  for (const Sm80Tile& tile : tiles_) {
    occupancies_.push_back(occupancy_of(tile, card));
    const std::string key = key_of(tile, operand);
    const bool is_calibrated = card.calibration && card.calibration->weights.contains(key);
    weights_.push_back(is_calibrated ? card.calibration->weights.at(key) : usual_weights(tile, operand, card));
  }
}

Schedule CostModel::split(const ProblemShape& shape, int tile, std::int64_t splits) const {
  if (splits == 1) return {.tile = tile, .split_k = shape.k};
  const std::int64_t tile_k = tiles_[tile].tile_k_bytes() / operand_.bytes();
  const std::int64_t split_k = divide_up(shape.k, splits * tile_k) * tile_k;
  return {.tile = tile, .splits = static_cast<int>(divide_up(shape.k, split_k)), .split_k = split_k};
}

template <class Visit>
void CostModel::for_each_candidate(const ProblemShape& shape, Visit visit) const {
  for (int tile = 0; tile < tiles_.size(); ++tile) {
    visit(split(shape, tile, 1));
    // Up to two waves, splits may even out the load.
    const std::int64_t room = std::int64_t{2} * card_.multiprocessors * std::min(occupancies_[tile], 2);
    const std::int64_t most = shape.most_splits > 1 ? std::min(shape.most_splits, room / shape.tiles(tiles_[tile])) : 1;
    for (const int splits : kSplitCounts) {
      if (splits > most) break;
      if (splits > 1) visit(split(shape, tile, splits));
    }
  }
}

std::vector<Schedule> CostModel::candidates(const ProblemShape& shape) const {
  std::vector<Schedule> all;
  for_each_candidate(shape, [&](const Schedule& schedule) { all.push_back(schedule); });
  return all;
}

Schedule CostModel::choose(const ProblemShape& shape) const {
  Schedule best = split(shape, 0, 1);
  double least = std::numeric_limits<double>::infinity();
  for_each_candidate(shape, [&](const Schedule& schedule) {
    const double cycles = cost_of(terms(shape, schedule), weights_[schedule.tile]);
    if (cycles < least) least = cycles, best = schedule;
  });
  return best;
}

Schedule CostModel::numbered(const ProblemShape& shape, std::int64_t number) const {
  const int splits = kSplitCounts.at(number / tiles_.size() % kSplitCounts.size());
  return split(shape, static_cast<int>(number % tiles_.size()), std::min<std::int64_t>(splits, shape.most_splits));
}

CostVector CostModel::terms(const ProblemShape& shape, const Schedule& schedule) const {
  const Sm80Tile& tile = tiles_[schedule.tile];
  const std::int64_t tile_k = tile.tile_k_bytes() / operand_.bytes();
  const auto depth = static_cast<double>(divide_up(schedule.split_k, tile_k) * tile_k);
  const std::int64_t blocks = shape.tiles(tile) * schedule.splits;
  const std::int64_t blocks_of_sm = divide_up(blocks, card_.multiprocessors);
  const auto waves = static_cast<double>(divide_up(blocks_of_sm, occupancies_[schedule.tile]));
  CostVector terms{};
  terms[kLaunch] = 1;
  terms[kDepthOfBusiestSm] = static_cast<double>(blocks_of_sm) * depth;
  terms[kDepthOfMeanSm] = static_cast<double>(blocks) / card_.multiprocessors * depth;
  terms[kDepthOfWaves] = waves * depth;
  terms[kBlocksOfBusiestSm] = static_cast<double>(blocks_of_sm);
  terms[kWaves] = waves;
  if (shape.is_ragged) terms[kRaggedDepth] = terms[kDepthOfBusiestSm];
  if (schedule.splits > 1) {
    terms[kIsSplit] = 1;
    terms[kPartialSumsPerSm] =
        static_cast<double>(schedule.splits * shape.batch * shape.m * shape.n) / card_.multiprocessors;
  }
  return terms;
}

TileEstimate CostModel::estimate(const ProblemShape& shape, const Schedule& schedule) const {
  return {.tile = key_of(tiles_[schedule.tile], operand_),
          .splits = schedule.splits,
          .terms = terms(shape, schedule),
          .weights = weights_[schedule.tile]};
}

int CostModel::shared_bytes(const ProblemShape& shape, const Schedule& schedule) const {
  const Sm80Tile& tile = tiles_[schedule.tile];
  if (!card_.chip->features.programmatic_dependent_launch ||
      cost_of(terms(shape, schedule), weights_[schedule.tile]) < kCyclesWorthSpreading)
    return tile.shared_bytes();
  const std::int64_t blocks_of_sm = divide_up(shape.tiles(tile) * schedule.splits, card_.multiprocessors);
  return std::max(tile.shared_bytes(), static_cast<int>(card_.shared_bytes_per_block / (blocks_of_sm + 1)));
}

}  // namespace steppe::cuda::sm80
