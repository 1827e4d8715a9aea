// The wgmma kernel's problem, tile and shared memory. Host and device both compile this file.
//
// A convolution is an implicit GEMM: M counts pixels, N output channels, and K the taps of all input channels. The
// channels are cut into chunks of 32, 64 or 128 bytes, the tile's K. A step multiplies one tap of one chunk.
// A 3-D convolution is a 2-D one whose images are the planes of the result, and whose taps along the depth are further
// chunks.
//
//     | barriers, padding | stages of A | stages of B | split-K partial sums |
//     0                   ^ aligned to 1,024 bytes
//
//     a stage of A, im2col:  [tile M, tile K], for one step
//     a stage of A, halo:    [height + halo, width + halo, tile K], for all the taps of a chunk
//     a stage of B:          [tile N, tile K], for one step
//
// All rows are K-major, with the swizzle of their width.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

constexpr int kWarpgroupSize = 128;
constexpr int kWgmmaM = 64;
constexpr int kSwizzleAlignment = 1024;
constexpr int kMaxStagesA = 16;
constexpr int kMaxStagesB = 40;
/// For the barriers, and for aligning what follows them.
constexpr int kSm90HeaderBytes = 2 * kSwizzleAlignment;
constexpr int kPromotedDepth = 1024;

/// What is compiled into a variant. Two producer warps follow the consumer warpgroups.
struct Sm90Tile {
  int warpgroups = 1;
  /// The instructions along M of each warpgroup.
  int mmas_m = 1;
  int tile_n = 32;
  /// K takes enough steps to repay some more work for each tile.
  bool is_deep = false;
  /// See `result_lanes`.
  bool gives_codes = false;
  /// Float8 sums move from the tensor cores into a second set of accumulators, every `kPromotedDepth` along K.
  bool promotes = false;

  constexpr int tile_m() const { return kWgmmaM * warpgroups * mmas_m; }
  constexpr int accumulators() const { return mmas_m * tile_n / 2; }
  constexpr int sum_registers() const { return accumulators() * (promotes ? 2 : 1); }
  constexpr int consumer_threads() const { return kWarpgroupSize * warpgroups; }
  /// The consumers have enough registers only with the producers', which then fill a warpgroup (setmaxnreg).
  constexpr bool reallocates_registers() const { return warpgroups > 1 || sum_registers() > 96; }
  constexpr int threads() const {
    return consumer_threads() + (reallocates_registers() ? kWarpgroupSize : 2 * kWarpSize);
  }
  constexpr int blocks_per_sm() const { return warpgroups > 1 ? 1 : sum_registers() <= 32 ? 3 : 2; }
  constexpr int consumer_registers() const {
    return warpgroups > 1 ? 232 : reallocates_registers() ? 216 : sum_registers() <= 32 ? 96 : 168;
  }
  constexpr bool allows_split_k() const { return tile_m() == kWgmmaM || (is_large() && tile_m() == 2 * kWgmmaM); }
  /// Only large tiles are taken in bands, and share their weights in a cluster. Their partial sums overwrite the
  /// stages.
  constexpr bool is_large() const { return is_deep && tile_m() > kWgmmaM && tile_n >= 96; }
  /// Where a multiprocessor has several blocks, one's epilogue runs under another's products anyway.
  constexpr bool defers_epilogue() const { return is_large() && blocks_per_sm() == 1 && !promotes; }
};

/// Split-K shares a tile out in parts. A part is one warp's rows of a unit: four vectors of `lanes` columns.
constexpr int split_k_part_bytes(const Sm90Tile& tile, int lanes) {
  return tile.mmas_m * 16 * 4 * lanes * static_cast<int>(sizeof(float));
}
constexpr int split_k_parts(const Sm90Tile& tile, int lanes) {
  return tile.consumer_threads() / kWarpSize * (tile.tile_n / (4 * lanes));
}

/// Pairs are {height, width}.
struct Sm90Problem {
  const char* weights = nullptr;
  int n = 0;
  int padded_n = 0;
  Divisor group_n;
  int group_channels = 0;
  int m = 0;
  int extents[2] = {};  ///< Of the result.
  int strides[2] = {};
  int dilations[2] = {};
  int pads[2] = {};
  Divisor taps;
  Divisor taps_across;
  int taps_down = 0;
  int spans[2] = {};  ///< From the first tap to the last.

  int tiles = 0;
  /// Where M depends on a count: each `unit_m` rows make `tiles_per_unit` tiles.
  Divisor unit_m;
  int tiles_per_unit = 0;
  Divisor tiles_n;
  /// The order of tiles: see sm90_scheduler.cuh.
  int first_tile_m = 0;
  int log_band = 0;
  int tiles_in_whole_bands = 0;
  Divisor last_band;
  /// With a halo, the tiles down and across an image; otherwise its pixels.
  Divisor places[2];
  int has_halo = 0;
  /// The stages of A that one tile takes, over all of K.
  int loads = 0;
  int steps_per_load = 0;
  int tile_extents[2] = {};
  /// In a descriptor's units of 16 bytes: from past the last tap of a line to the next line, and from tap to tap.
  int tap_shifts[2] = {};
  /// The rows of a tile from one line of pixels to the next.
  Divisor pitch;
  /// A's descriptor's stride byte offset: from each 8 rows of a tile to the next 8.
  int stride_byte_offset = 0;

  int load_bytes = 0;
  int stage_bytes_a = 0;
  int stages_a = 0;
  int stages_b = 0;
  int steps_per_stage_b = 0;
  /// B's stages, one for each load of A, hold all of a block's weights, which are then loaded once.
  int is_b_resident = 0;
  int log_split_k = 0;
  /// Blocks come in clusters of two. Where their tiles have the same columns, each loads half of B for both.
  int multicasts = 0;
};

/// The outermost spatial axis of a 3-D convolution.
struct Sm90Depth {
  Divisor planes;  ///< Of the result.
  Divisor taps;
  int stride = 1;
  int dilation = 1;
  int pad = 0;
};

/// What is compiled in of how the operands arrive.
template <bool kHasDepth, bool kHasComputedWeights, class GeneratedPrologue>
struct Sm90Operands {
  /// See sm90_prologue.cuh. It may be void.
  using Prologue = GeneratedPrologue;
  /// The kernel's arguments have an `Sm90Depth depth`.
  static constexpr bool kIsVolume = kHasDepth;
  /// The weights come from an earlier kernel of the run.
  static constexpr bool kAwaitsWeights = kHasComputedWeights;
};

}  // namespace steppe
