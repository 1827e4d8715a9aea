#include "cuda/generate/matrix_tiles.h"

#include <algorithm>

#include "cuda/generate/generated_routine.h"

namespace steppe::cuda {
namespace {

// In cycles of one multiprocessor.
constexpr double kBytesFromL2 = 32;
constexpr double kSharedBytes = 128;
constexpr double kStepLatency = 120;
constexpr double kBlockLatency = 2000;

/// The products that a multiprocessor sums in a cycle. Consumer chips halve their tensor cores' rate for float32 sums.
double products_per_cycle(const MatrixShape& shape, const Target& target) {
  const int chip = target.compute_capability;
  if (!shape.uses_tensor_cores) return chip <= 80 ? 64 : 128;
  return (chip == 80 ? 2048 : chip == 90 || chip == 100 ? 2560 : 512) / shape.element_bytes;
}

double cycles(const MatrixShape& shape, const MatrixTile& tile, const Target& target) {
  const std::int64_t blocks =
      shape.batch * divide_up(shape.rows, tile.rows()) * divide_up(shape.columns, tile.columns());
  const std::int64_t load = divide_up(blocks, target.multiprocessors);
  const int resident =
      std::clamp(target.shared_bytes_per_block / (tile.stages(target, true) * tile.stage_bytes()), 1, tile.sharers());
  const int step_depth = 64 * tile.depth_warps / shape.element_bytes;
  const auto steps = static_cast<double>(divide_up(shape.depth, step_depth));
  const double multiplying = tile.rows() * tile.columns() * step_depth / products_per_cycle(shape, target);
  const double loading = tile.stage_bytes() / kBytesFromL2;
  const double reading = 2.0 * tile.threads() * (16 * tile.fragments + 8 * tile.octets) / kSharedBytes;
  // The three overlap only in part, and a block's latencies hide only behind other blocks.
  const double step = (std::max({multiplying, loading, reading}) + multiplying + loading + reading) / 2;
  return static_cast<double>(load) * (steps * step + tile.rows() * tile.columns() / 8.0) +
         static_cast<double>(divide_up(load, resident)) * (steps * kStepLatency + kBlockLatency);
}

}  // namespace

int MatrixTile::stages(const Target& target, bool copies) const {
  return copies ? std::clamp((target.shared_bytes_per_block / 2 - 1024) / stage_bytes(), 2, 4) : 2;
}

std::vector<MatrixTile> matrix_tiles_for(std::int64_t columns) {
  // The first one's warps share the depth.
  if (columns <= 32) return {{1, 1, 4, 2, 4}, {4, 1, 1, 2, 4}};
  if (columns <= 64) return {{1, 1, 4, 2, 4}, {2, 2, 1, 2, 4}, {4, 1, 1, 4, 8}};
  // Two large ones, so that one of them divides evenly among the multiprocessors more often.
  return {{1, 1, 4, 2, 4}, {2, 2, 1, 2, 4}, {2, 2, 1, 3, columns % 192 == 0 ? 12 : 8}, {2, 2, 1, 4, 8}};
}

std::size_t choose_matrix_tile(const MatrixShape& shape, const std::vector<MatrixTile>& tiles, const Target& target) {
  return std::ranges::min_element(tiles, {}, [&](const MatrixTile& tile) { return cycles(shape, tile, target); }) -
         tiles.begin();
}

}  // namespace steppe::cuda
