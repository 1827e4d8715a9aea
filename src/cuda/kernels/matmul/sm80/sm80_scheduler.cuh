// The mma.sync kernel's tile scheduler: one block for each tile, along N first, then M, then the batch.
#pragma once

#include "sm80_config.cuh"

namespace steppe {

/// The first row and column of a block's tile, and those of its warp's part within that.
template <class Config, class Index>
struct Sm80Work {
  int batch;
  Index m;
  Index n;
  int warp_m;
  int warp_n;
  int slice;

  explicit STEPPE_DEVICE Sm80Work(const Sm80Problem& problem) : batch(blockIdx.x) {
    n = static_cast<Index>(take_remainder(batch, problem.tiles_n)) * Config::kTileN;
    m = static_cast<Index>(take_remainder(batch, problem.tiles_m)) * Config::kTileM;
    const int warp = threadIdx.x / kWarpSize;
    warp_m = warp % Config::kWarpsM * Config::kMmasM * Sm80Tile::kMmaM;
    warp_n = warp / Config::kWarpsM % Config::kWarpsN * Config::kMmasN * Sm80Tile::kMmaN;
    slice = warp / (Config::kWarpsM * Config::kWarpsN);
  }
};

}  // namespace steppe
