// The mma.sync kernel's tile scheduler: one block for each tile and split of K. In a band of a matrix, tiles run along
// M first:
//
//     0  8 16
//     1  9 17
//     :  :  :
//     7 15 23
//    24 32 40
#pragma once

#include "sm80_config.cuh"

namespace steppe {

/// The first row and column of a block's tile, those of its warp's part within that, and its part of K.
template <class Config, class Index>
struct Sm80Work {
  int batch;
  Index m;
  Index n;
  Index first_k;
  Index end_k;
  int warp_m;
  int warp_n;
  int slice;

  STEPPE_DEVICE Sm80Work(const Sm80Problem& problem, int block) : batch(block) {
    constexpr int kBandTiles = Sm80Problem::kBandTiles;
    int band = take_remainder(batch, problem.tiles_of_matrix);
    int column = take_remainder(band, problem.tiles_of_band);
    int row = column % kBandTiles;
    if (band < problem.whole_bands) {
      column /= kBandTiles;
    } else {
      row = take_remainder(column, problem.last_band_tiles);
    }
    m = static_cast<Index>(band * kBandTiles + row) * Config::kTileM;
    n = static_cast<Index>(column) * Config::kTileN;
    const auto split_k = static_cast<Index>(problem.split_k);
    first_k = static_cast<Index>(blockIdx.y) * split_k;
    end_k = first_k + min(split_k, static_cast<Index>(problem.k) - first_k);
    const int warp = threadIdx.x / kWarpSize;
    warp_m = warp % Config::kWarpsM * Config::kMmasM * Sm80Tile::kMmaM;
    warp_n = warp / Config::kWarpsM % Config::kWarpsN * Config::kMmasN * Sm80Tile::kMmaN;
    slice = warp / (Config::kWarpsM * Config::kWarpsN);
  }
};

}  // namespace steppe
