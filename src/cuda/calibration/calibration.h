// What `steppe calibrate` learns of a card: the weights of the mma.sync kernel's cost model.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <numeric>
#include <string>
#include <vector>

namespace steppe::cuda {

/// What the time of a product grows with. A depth is elements of K, summed over blocks or over waves of them.
enum CostTerm : std::uint8_t {
  kLaunch,
  kDepthOfBusiestSm,
  kDepthOfMeanSm,
  kDepthOfWaves,
  kBlocksOfBusiestSm,
  kWaves,
  kIsSplit,
  kPartialSumsPerSm,
  /// `kDepthOfBusiestSm` again, if the windows' pixels are no whole number of cache lines.
  kRaggedDepth,
  kCostTermCount,
};

/// The terms, or their weights in cycles.
using CostVector = std::array<double, kCostTermCount>;

inline double cost_of(const CostVector& terms, const CostVector& weights) {
  return std::inner_product(terms.begin(), terms.end(), weights.begin(), 0.0);
}

struct Calibration {
  /// By operand type and tile, as in "float16 128x256/8". Other tiles keep the weights that follow from `Chip`.
  std::map<std::string, CostVector> weights;
};

/// One way to run a product, as the cost model sees it.
struct TileEstimate {
  std::string tile;  ///< A key of `Calibration::weights`.
  int splits = 1;
  CostVector terms{};
  CostVector weights{};
};

/// For a plan with one product of constant extents. Its routine lists the candidates here, and takes the chosen one.
struct TileTrial {
  std::size_t chosen = 0;
  std::vector<TileEstimate> candidates;
};

}  // namespace steppe::cuda
