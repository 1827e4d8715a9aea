// The mma.sync kernel's problem, tile and shared memory. Host and device both compile this file.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

/// C [M, N] = A [M, K] B [K, N], for each of a batch. M may depend on a count, so the kernel computes it.
struct Sm80Problem {
  /// Tiles are taken in bands of so many along M, so that those which run together share operands in L2.
  static constexpr int kBandTiles = 8;

  long long n = 0;
  long long k = 0;
  /// The part of K that one block sums. The grid has a row for each such split.
  long long split_k = 0;
  int splits = 1;
  int batch = 1;
  Divisor tiles_of_matrix;
  Divisor tiles_of_band;
  /// The last band may have fewer tiles along M.
  int whole_bands = 0;
  Divisor last_band_tiles;
  /// With several splits, their sums: [splits, batch, M, N in whole vectors]. Integers lie there as their bits.
  float* partial_sums = nullptr;
};

/// Of the launch that adds up the splits.
constexpr int kSplitSumThreads = 128;

/// A block's warps form a grid over M, N and K. Those along K each sum one slice of every stage (sliced-K).
///
///     shared memory:  | stage 0 | stage 1 | ...
///     a stage:        | slice 0 | slice 1 | ...
///     a slice:        | A [tile M, slice K] | B [tile N, slice K] | a spare line, among several narrow slices |
///
/// The spare line puts the next slice on other banks.
struct Sm80Tile {
  static constexpr int kMmaM = 16;
  static constexpr int kMmaN = 8;
  /// A wide slice takes whole lines of L2, which come faster than halves, and needs half as many barriers.
  static constexpr int kNarrowSlice = 64, kWideSlice = 128;

  int warps_m = 1;
  int warps_n = 1;
  int warps_k = 1;
  /// A warp's tile, in instructions.
  int mmas_m = 2;
  int mmas_n = 4;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 4;
  int slice_k_bytes = kNarrowSlice;
  int stages = 2;
  /// 1 or 0: see `result_lanes`.
  int gives_codes = 0;
  /// 1 if sums of float8 must have all the bits of a float32.
  int promotes = 0;

  constexpr int tile_m() const { return warps_m * mmas_m * kMmaM; }
  constexpr int tile_n() const { return warps_n * mmas_n * kMmaN; }
  constexpr int tile_k_bytes() const { return warps_k * slice_k_bytes; }
  constexpr int threads() const { return kWarpSize * warps_m * warps_n * warps_k; }
  constexpr int slice_bytes() const {
    return (tile_m() + tile_n() + (warps_k > 1 && slice_k_bytes == kNarrowSlice ? 1 : 0)) * slice_k_bytes;
  }
  constexpr int stage_bytes() const { return slice_bytes() * warps_k; }
  constexpr int shared_bytes() const { return stages * stage_bytes(); }

  /// Of one thread.
  constexpr int accumulators() const { return 4 * mmas_m * mmas_n; }
  constexpr int most_registers() const {
    const int share = (1 << 16) / (threads() * blocks_per_sm) / 8 * 8;
    return share < 255 ? share : 255;
  }
};

}  // namespace steppe
