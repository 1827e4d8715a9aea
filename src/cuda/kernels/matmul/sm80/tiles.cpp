#include "cuda/kernels/matmul/sm80/tiles.h"

#include <algorithm>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda::sm80 {
namespace {

// In cycles of one multiprocessor, as an H200 showed them.
constexpr double kStageLatency = 60;
constexpr double kBlockLatency = 4000;
/// A shorter kernel gains more from starting early than from an even spread.
constexpr double kCyclesWorthSpreading = 15000;
/// Issue slots for each multiply-add, loads and addresses included.
constexpr double kSlotsPerFma = 1.5;

double multiply_adds_per_cycle(const OperandTraits& operand, const Chip& chip) {
  return operand.uses_tensor_cores() ? chip.mma_sync_flops * operand.tensor_rate / 2
                                     : chip.fma_flops / 2.0 / kSlotsPerFma;
}

double cycles(const ProblemShape& shape, const Sm80Tile& tile, const Card& card) {
  const std::int64_t blocks_of_sm = divide_up(shape.blocks(tile), card.multiprocessors);
  const int occupancy = std::clamp(card.shared_bytes_per_block / (stages_of(tile, card, true) * tile.stage_bytes()), 1,
                                   tile.blocks_per_sm);
  const int tile_k = tile.tile_k_bytes() / shape.operand->bytes();
  const auto iterations = static_cast<double>(divide_up(shape.k, tile_k));
  const double math = tile.tile_m() * tile.tile_n() * tile_k / multiply_adds_per_cycle(*shape.operand, *card.chip);
  const double global_loads =
      tile.stage_bytes() / (tile.warps_k > 1 ? card.chip->l2_bytes_of_whole_lines : card.chip->l2_bytes_of_half_lines);
  const double shared_loads =
      tile.threads() *
      (shape.operand->uses_tensor_cores() ? (2 * tile.mmas_m + tile.mmas_n) / 8.0 : tile.mmas_m + tile.mmas_n);
  // The three overlap only in part, and a block's latencies hide only behind other blocks.
  const double iteration = std::max({math, global_loads, shared_loads}) + 0.15 * (math + global_loads + shared_loads);
  const double epilogue = tile.tile_m() * tile.tile_n() * tile.warps_k / 8.0;
  return static_cast<double>(blocks_of_sm) * (iterations * iteration + epilogue) +
         static_cast<double>(divide_up(blocks_of_sm, occupancy)) * (iterations * kStageLatency + kBlockLatency);
}

}  // namespace

int stages_of(const Sm80Tile& tile, const Card& card, bool uses_cp_async) {
  const int room =
      card.shared_bytes_per_block / (tile.blocks_per_sm > 3 ? 2 : tile.blocks_per_sm) - kSharedReservedPerBlock;
  return uses_cp_async ? std::clamp(room / tile.stage_bytes(), 2, 4) : 2;
}

std::int64_t ProblemShape::blocks(const Sm80Tile& tile) const {
  return batch * divide_up(m, tile.tile_m()) * divide_up(n, tile.tile_n());
}

std::vector<Sm80Tile> tiles_for(std::int64_t n, const OperandTraits& operand, bool both_use_cp_async,
                                const Card& card) {
  constexpr Sm80Tile kSmallest{.warps_k = 4};
  constexpr Sm80Tile kSmall{.warps_m = 2, .warps_n = 2};
  if (n <= 32) return {kSmallest, {.warps_m = 4}};
  if (!operand.uses_tensor_cores()) {
    const Sm80Tile sliced{.warps_n = 2, .warps_k = 2, .mmas_m = 6, .blocks_per_sm = both_use_cp_async ? 3 : 2};
    if (n <= 64) return {kSmallest, kSmall, sliced};
    return {kSmallest, kSmall, {.warps_n = 4, .mmas_m = 6, .blocks_per_sm = 2}, sliced};
  }
  if (n <= 64) return {kSmallest, kSmall, {.warps_m = 4, .mmas_m = 4, .mmas_n = 8, .blocks_per_sm = 2}};
  Sm80Tile sliced{.warps_m = 2, .warps_n = 2, .warps_k = 2, .mmas_m = 3, .mmas_n = 12, .blocks_per_sm = 1};
  if (n % sliced.tile_n() != 0 || 2 * sliced.stage_bytes() > card.shared_bytes_per_block) sliced.mmas_n = 8;
  return {kSmallest, kSmall, {.warps_m = 2, .warps_n = 2, .mmas_m = 3, .mmas_n = 8, .blocks_per_sm = 2}, sliced};
}

int shared_bytes_of(const ProblemShape& shape, const Sm80Tile& tile, const Card& card, bool uses_cp_async) {
  const int needed = stages_of(tile, card, uses_cp_async) * tile.stage_bytes();
  if (!card.chip->features.programmatic_dependent_launch || cycles(shape, tile, card) < kCyclesWorthSpreading)
    return needed;
  const std::int64_t blocks_of_sm = divide_up(shape.blocks(tile), card.multiprocessors);
  return std::max(needed, static_cast<int>(card.shared_bytes_per_block / (blocks_of_sm + 1)));
}

std::size_t choose_tile(const ProblemShape& shape, const std::vector<Sm80Tile>& tiles, const Card& card) {
  return std::ranges::min_element(tiles, {}, [&](const Sm80Tile& tile) { return cycles(shape, tile, card); }) -
         tiles.begin();
}

}  // namespace steppe::cuda::sm80
