// The mma.sync kernel's tiles and cost model. The choice is a pure function of the extents and the card.
#pragma once

#include <cstdint>
#include <vector>

#include "cuda/card.h"
#include "cuda/kernels/matmul/sm80/sm80_layout.cuh"

namespace steppe::cuda::sm80 {

struct ProblemShape {
  const OperandTraits* operand;
  std::int64_t batch = 1;
  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;

  std::int64_t blocks(const Sm80Tile& tile) const;
};

/// cp.async runs several stages ahead. Loads through registers cannot.
int stages_of(const Sm80Tile& tile, const Card& card, bool uses_cp_async);

/// The tiles worth compiling for a product whose N is at most `n`.
std::vector<Sm80Tile> tiles_for(std::int64_t n, const OperandTraits& operand, bool both_use_cp_async, const Card& card);

/// The place in `tiles` of the one that the cost model expects to be fastest.
std::size_t choose_tile(const ProblemShape& shape, const std::vector<Sm80Tile>& tiles, const Card& card);

/// What a block asks for. With programmatic dependent launch, blocks go wherever there is room first, several to a
/// multiprocessor while others get none. Asking for more than they need spreads them evenly.
int shared_bytes_of(const ProblemShape& shape, const Sm80Tile& tile, const Card& card, bool uses_cp_async);

}  // namespace steppe::cuda::sm80
