#include "cuda/kernels/matmul/sm80/matrix_tiles.h"

#include <algorithm>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda {
namespace {

// In cycles of one multiprocessor, as an H200 showed them. L2 gives more when a step takes whole lines of it.
constexpr double kBytesOfHalfLines = 24;
constexpr double kBytesOfWholeLines = 34;
constexpr double kStepLatency = 60;
constexpr double kBlockLatency = 4000;
/// A shorter kernel gains more from starting early than from an even spread.
constexpr double kCyclesWorthSpreading = 15000;

/// The products that a multiprocessor sums in a cycle. Consumer chips halve their tensor cores' rate for float32 sums.
double products_per_cycle(const MatrixShape& shape, const Target& target) {
  const int chip = target.compute_capability;
  if (!shape.uses_tensor_cores) return (chip <= 80 ? 64 : 128) / 1.5;
  return (chip == 80 ? 2048 : chip == 90 || chip == 100 ? 2560.0 : 512) / shape.element_bytes;
}

double cycles(const MatrixShape& shape, const MatrixTile& tile, const Target& target) {
  const std::int64_t load = divide_up(shape.blocks(tile), target.multiprocessors);
  const int resident =
      std::clamp(target.shared_bytes_per_block / (tile.stages(target, true) * tile.stage_bytes()), 1, tile.sharers);
  const int step_depth = 64 * tile.depth_warps / shape.element_bytes;
  const auto steps = static_cast<double>(divide_up(shape.depth, step_depth));
  const double multiplying = tile.rows() * tile.columns() * step_depth / products_per_cycle(shape, target);
  const double loading = tile.stage_bytes() / (tile.depth_warps > 1 ? kBytesOfWholeLines : kBytesOfHalfLines);
  const double reading = tile.threads() * (shape.uses_tensor_cores ? (2 * tile.fragments + tile.octets) / 8.0
                                                                   : tile.fragments + tile.octets);
  // The three overlap only in part, and a block's latencies hide only behind other blocks.
  const double step = std::max({multiplying, loading, reading}) + 0.15 * (multiplying + loading + reading);
  return static_cast<double>(load) * (steps * step + tile.rows() * tile.columns() * tile.depth_warps / 8.0) +
         static_cast<double>(divide_up(load, resident)) * (steps * kStepLatency + kBlockLatency);
}

}  // namespace

int MatrixTile::stages(const Target& target, bool copies) const {
  const int room = target.shared_bytes_per_block / (sharers > 3 ? 2 : sharers) - 1024;
  return copies ? std::clamp(room / stage_bytes(), 2, 4) : 2;
}

std::int64_t MatrixShape::blocks(const MatrixTile& tile) const {
  return batch * divide_up(rows, tile.rows()) * divide_up(columns, tile.columns());
}

std::vector<MatrixTile> matrix_tiles_for(std::int64_t columns, bool uses_tensor_cores, bool copies_both,
                                         const Target& target) {
  const MatrixTile smallest{1, 1, 4, 2, 4};
  const MatrixTile small{2, 2, 1, 2, 4};
  if (columns <= 32) return {smallest, {4, 1, 1, 2, 4}};
  // For long sums, two sets of warps share the depth.
  if (!uses_tensor_cores) {
    const MatrixTile deep{1, 2, 2, 6, 4, copies_both ? 3 : 2};
    if (columns <= 64) return {smallest, small, deep};
    return {smallest, small, {1, 4, 1, 6, 4, 2}, deep};
  }
  if (columns <= 64) return {smallest, small, {4, 1, 1, 4, 8, 2}};
  MatrixTile deep{2, 2, 2, 3, 12, 1};
  if (columns % deep.columns() != 0 || 2 * deep.stage_bytes() > target.shared_bytes_per_block) deep.octets = 8;
  return {smallest, small, {2, 2, 1, 3, 8, 2}, deep};
}

int matrix_shared_bytes(const MatrixShape& shape, const MatrixTile& tile, const Target& target, bool copies) {
  const int needed = tile.stages(target, copies) * tile.stage_bytes();
  const std::int64_t load = divide_up(shape.blocks(tile), target.multiprocessors);
  if (target.compute_capability < 90 || cycles(shape, tile, target) < kCyclesWorthSpreading) return needed;
  return std::max(needed, static_cast<int>(target.shared_bytes_per_block / (load + 1)));
}

std::size_t choose_matrix_tile(const MatrixShape& shape, const std::vector<MatrixTile>& tiles, const Target& target) {
  return std::ranges::min_element(tiles, {}, [&](const MatrixTile& tile) { return cycles(shape, tile, target); }) -
         tiles.begin();
}

}  // namespace steppe::cuda
