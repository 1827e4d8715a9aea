// The wgmma kernel's tile scheduler. Blocks are persistent, and take every so many tiles. A small problem has a cluster
// for each tile instead, whose blocks each sum a part of K (split-K).
//
// Tiles are numbered in bands along M. Those that run together then share rows and columns in L2, and neighbours have
// the same weights. With 5 tiles along M, 3 along N, and bands of 4:
//
//      0  4  8
//      1  5  9
//      2  6 10
//      3  7 11
//     12 13 14
//
// A kernel that runs backward starts from the last tile along M.
#pragma once

#include "sm90_pipeline.cuh"

namespace steppe {

/// A tile's coordinates, in tiles.
struct Sm90Place {
  int m;
  int n;
};

/// Where a tile starts.
struct Sm90Work {
  int n;
  int m;  ///< Unless it has a halo.
  int image;
  int y;
  int x;
};

template <class Config, bool kIsCounted>
class Sm90Scheduler {
 public:
  explicit STEPPE_DEVICE Sm90Scheduler(const Sm90Problem& problem)
      : problem(problem),
        log_split_k(Config::kAllowsSplitK ? problem.log_split_k : 0),
        split(blockIdx.x & ((1 << log_split_k) - 1)),
        first_load(problem.loads * split >> log_split_k),
        loads(warp_uniform((problem.loads * (split + 1) >> log_split_k) - first_load)) {}

  /// The grid is for the most rows that a count allows. This gives the actual ones.
  STEPPE_DEVICE void limit_rows(int rows) {
    m = rows;
    tiles = divide_natural(m + problem.unit_m.value - 1, problem.unit_m) * problem.tiles_per_unit;
  }

  STEPPE_DEVICE int first_tile() const { return blockIdx.x >> log_split_k; }
  STEPPE_DEVICE int tile_stride() const { return gridDim.x >> log_split_k; }

  STEPPE_DEVICE bool multicasts() const { return Config::kIsLarge && problem.multicasts; }
  /// Two blocks that share weights keep step. So after an odd count of tiles, the last is repeated, and not stored.
  STEPPE_DEVICE int end() const { return multicasts() ? tiles + tiles % 2 : tiles; }
  STEPPE_DEVICE bool is_repeat(int tile) const { return Config::kIsLarge && tile >= tiles; }

  STEPPE_DEVICE Sm90Place place_of(int tile) const {
    if constexpr (!Config::kIsLarge) {
      const int n = take_remainder(tile, problem.tiles_n);
      return {tile, n};
    }
    tile = min(tile, tiles - 1);
    int in_last_band = max(tile - problem.tiles_in_whole_bands, 0);
    tile -= in_last_band;
    const int row = (tile & ((1 << problem.log_band) - 1)) + take_remainder(in_last_band, problem.last_band);
    int band = tile >> problem.log_band;
    const int n = take_remainder(band, problem.tiles_n) + in_last_band;
    return {(band << problem.log_band) + row, n};
  }

  STEPPE_DEVICE Sm90Work work_at(int tile) const {
    const Sm90Place place = place_of(tile);
    Sm90Work work;
    work.n = place.n * Config::kTileN;
    const int tile_m = abs(problem.first_tile_m - place.m);
    work.m = tile_m * Config::kTileM;
    work.image = problem.has_halo ? tile_m : work.m;
    work.x = take_remainder(work.image, problem.places[1]) * problem.tile_extents[1];
    work.y = take_remainder(work.image, problem.places[0]) * problem.tile_extents[0];
    return work;
  }

  /// The pixel of the result that a row of the tile gives, or -1.
  STEPPE_DEVICE int pixel_of(const Sm90Work& work, int row) const {
    const Sm90Problem& p = problem;
    if (!p.has_halo) return row < m - work.m ? work.m + row : -1;
    const int across = take_remainder(row, p.pitch);
    const int y = work.y + row;
    const int x = work.x + across;
    const bool inside = row < p.tile_extents[0] && across < p.tile_extents[1] && y < p.extents[0] && x < p.extents[1];
    const int pixel = (work.image * p.extents[0] + y) * p.extents[1] + x;
    return inside && (!kIsCounted || pixel < m) ? pixel : -1;
  }

  const Sm90Problem& problem;
  int log_split_k;
  /// This block's rank in its cluster, and its part of K.
  int split;
  int first_load;
  int loads;
  int m = problem.m;
  int tiles = problem.tiles;
};

}  // namespace steppe
