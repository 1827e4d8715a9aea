// The mma.sync kernel's cost model. Its choice is a pure function of the extents, the card and its calibration.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/calibration/calibration.h"
#include "cuda/kernels/matmul/sm80/tiles.h"

namespace steppe::cuda::sm80 {

struct ProblemShape {
  std::int64_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  /// What the scratch memory has room for.
  std::int64_t most_splits = 1;
  /// See `kRaggedDepth`.
  bool is_ragged = false;

  std::int64_t tiles(const Sm80Tile& tile) const;
};

/// A tile, by its place in the model's list, and how K is split across blocks.
struct Schedule {
  int tile = 0;
  int splits = 1;
  /// The depth of each split, in whole stages.
  std::int64_t split_k = 0;
};

constexpr int kMostSplits = 64;

class CostModel {
 public:
  CostModel(std::vector<Sm80Tile> tiles, const OperandTraits& operand, const Card& card);

  const std::vector<Sm80Tile>& tiles() const { return tiles_; }

  /// Every tile, with each number of splits that could help to fill the GPU.
  std::vector<Schedule> candidates(const ProblemShape& shape) const;
  /// The candidate that is expected to be fastest.
  Schedule choose(const ProblemShape& shape) const;
  /// For $STEPPE_TILE, which counts through the tiles, and then again with each greater number of splits.
  Schedule numbered(const ProblemShape& shape, std::int64_t number) const;

  /// What a calibration needs to know of a candidate.
  TileEstimate estimate(const ProblemShape& shape, const Schedule& schedule) const;
  /// What a block asks for. With programmatic dependent launch, blocks go wherever there is room first, several to a
  /// multiprocessor while others get none. Asking for more than they need spreads them evenly.
  int shared_bytes(const ProblemShape& shape, const Schedule& schedule) const;

 private:
  template <class Visit>
  void for_each_candidate(const ProblemShape& shape, Visit visit) const;
  Schedule split(const ProblemShape& shape, int tile, std::int64_t splits) const;
  CostVector terms(const ProblemShape& shape, const Schedule& schedule) const;

  std::vector<Sm80Tile> tiles_;
  const OperandTraits& operand_;
  const Card& card_;
  /// For each tile.
  std::vector<int> occupancies_;
  std::vector<CostVector> weights_;
};

}  // namespace steppe::cuda::sm80
