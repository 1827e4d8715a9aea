// The mma.sync kernel's tiles. They follow from the chip and its shared memory, never from its rates or a calibration,
// so that a cache which was filled for a chip serves all its cards.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/card.h"
#include "cuda/kernels/matmul/sm80/sm80_layout.cuh"

namespace steppe::cuda::sm80 {

/// How an operand gets to shared memory.
struct LoaderCost {
  /// It lies in memory as shared memory needs it. Otherwise generated code computes it.
  bool is_copied = false;
  bool uses_cp_async = false;
  /// See sm80_mn_major.cuh.
  bool is_mn_major = false;
  /// Those that a thread keeps through the main loop, for each of its vectors of a stage.
  int registers_per_vector = 0;
};

/// The tiles worth compiling for a product whose N is at most `n`, smallest first.
std::vector<Sm80Tile> tiles_for(std::int64_t n, const OperandTraits& operand, const LoaderCost& a, const LoaderCost& b,
                                const Card& card);

/// The blocks that a multiprocessor holds at once.
int occupancy_of(const Sm80Tile& tile, const Card& card);

/// Such as "128x256/8", for eight warps.
std::string name_of(const Sm80Tile& tile);

}  // namespace steppe::cuda::sm80
