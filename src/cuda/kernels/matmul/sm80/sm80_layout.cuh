// The mma.sync kernel's problem, tile and shared memory. Host and device both compile this file.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

/// C [M, N] = A [M, K] B [K, N], for each of a batch. M may depend on a count, so the kernel computes it.
struct Sm80Problem {
  long long n = 0;
  long long k = 0;
  Divisor tiles_m;
  Divisor tiles_n;
};

/// A block's warps form a grid over M, N and K. Those along K each sum one slice of every stage (sliced-K).
///
///     shared memory:  | stage 0 | stage 1 | ...
///     a stage:        | slice 0 | slice 1 | ...
///     a slice:        | A [tile M, 64 bytes] | B [tile N, 64 bytes] | a spare row, if there are several slices |
///
/// The spare row puts the next slice on other banks.
struct Sm80Tile {
  static constexpr int kMmaM = 16;
  static constexpr int kMmaN = 8;
  static constexpr int kSliceKBytes = 64;

  int warps_m = 1;
  int warps_n = 1;
  int warps_k = 1;
  /// A warp's tile, in instructions.
  int mmas_m = 2;
  int mmas_n = 4;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 4;

  constexpr int tile_m() const { return warps_m * mmas_m * kMmaM; }
  constexpr int tile_n() const { return warps_n * mmas_n * kMmaN; }
  constexpr int tile_k_bytes() const { return warps_k * kSliceKBytes; }
  constexpr int threads() const { return kWarpSize * warps_m * warps_n * warps_k; }
  constexpr int slice_bytes() const { return (tile_m() + tile_n() + (warps_k > 1 ? 1 : 0)) * kSliceKBytes; }
  constexpr int stage_bytes() const { return slice_bytes() * warps_k; }
};

}  // namespace steppe
