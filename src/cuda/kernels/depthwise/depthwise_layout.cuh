// The depthwise kernel's problem and shared memory. Host and device both compile this file.
//
// A block takes a tile of the result's pixels, for one chunk of channels after another. The inner tile has the values
// under its windows. The convolution before the windows computes those from a patch of x, which serves all chunks.
//
//     | each warp's sums | inner tile [y, x, chunk] in float32 | a chunk's weights | patch [y, x, K] |
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

struct DepthwiseLayout {
  static constexpr int kChunk = 32;
  static constexpr int kMaxThreads = 256;
  /// A thread takes these neighbouring channels of a group of pixels.
  static constexpr int kLanes = 2;
  static constexpr int kGroupHeight = 2;
  static constexpr int kGroupWidth = 4;
  static constexpr int kGroupThreads = kChunk / kLanes;
  /// The neighbouring channels that the tensor cores leave in a thread.
  static constexpr int kProductLanes = 8;
  static constexpr int kMmaM = 16;
  /// The most that a patch's pixels times its width may be. See `Rectangle`.
  static constexpr int kExactProduct = 1 << 20;
  static constexpr int kMaxPixels = 3072;
  /// A stem's pixels are padded to this many channels, so that a row of its taps is a piece of K.
  static constexpr int kStemChannels = 4;
  /// The vectors of x that a thread has in flight, and the same where few are left.
  static constexpr int kLongBatch = 8;
  static constexpr int kShortBatch = 3;
  /// With the padding, the stores of two neighbouring pixels fall on different banks.
  static constexpr int kInnerPixelBytes = kChunk * 4 + kVectorBytes;
  static constexpr int kSumBytes = kMaxThreads / kWarpSize * kChunk * 4;
  /// The weights for one instruction's depth.
  static constexpr int kStepBytes = kChunk * kMmaKBytes;
};

/// Pairs are {height, width}.
struct DepthwiseProblem {
  const char* weights = nullptr;
  /// [batch, slots, channels]
  float* sums = nullptr;
  int slots = 0;
  int channels = 0;
  int extents[2] = {};
  int inner_extents[2] = {};
  int pads[2] = {};
  int x_extents[2] = {};
  int x_pads[2] = {};
  int x_channels = 0;

  int tile[2] = {};
  int inner_tile[2] = {};
  int tiles = 0;  ///< Of one image.
  Divisor tiles_across;
  int groups = 0;  ///< Of one tile.
  Divisor groups_across;
  /// The blocks that share an image's tiles, and those that share a tile's chunks.
  Divisor tile_blocks;
  Divisor chunk_blocks;
  int chunks_per_block = 0;

  /// The instructions along K for one row of the convolution's taps.
  int steps = 0;
  Divisor vectors;  ///< Of a pixel of the patch.
  int patch_pixel_bytes = 0;
  int weights_offset = 0;
  int patch_offset = 0;
};

}  // namespace steppe
