// How the kernel for a stem and its max pool divides its work. Host and device both compile this file.
//
// The weights are the instructions' first operand, and stay in registers. The second is eight neighbouring pixels,
// whose rows of taps overlap in a patch of x in shared memory. A warp takes a chunk of the channels down a strip of
// the result's columns.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

struct PooledStemLayout {
  static constexpr int kWarps = 4;
  static constexpr int kPoolStride = 2;
  static constexpr int kMmaM = 16;
  static constexpr int kMmaN = 8;
  /// The instructions across a strip.
  static constexpr int kMmasN = 2;
  /// A fragment of the weights takes four registers. These many leave room for two blocks, and for three.
  static constexpr int kMaxFragments = 42;
  static constexpr int kMaxFragmentsOfThreeBlocks = 22;

  int element_bytes = 2;
  int x_channels = 0;
  int channels = 0;
  /// Of the convolution.
  int taps_y = 1;
  int taps_x = 1;
  int stride_y = 1;
  int stride_x = 1;
  /// Two or three.
  int pool_taps_y = 2;
  int pool_taps_x = 2;

  /// The channels of a pixel of the patch. Each window starts at a whole word.
  constexpr int pixel_lanes() const { return x_channels + stride_x * x_channels * element_bytes % 4 / element_bytes; }
  constexpr int pixel_bytes() const { return pixel_lanes() * element_bytes; }
  constexpr int tap_row_bytes() const { return taps_x * pixel_bytes(); }
  /// A row of taps is padded to whole vectors, and a step along K is two of those.
  constexpr int tap_row_vectors() const { return (tap_row_bytes() + kVectorBytes - 1) / kVectorBytes; }
  constexpr int steps() const { return (taps_y * tap_row_vectors() + 1) / 2; }

  /// The instructions down a chunk's channels.
  constexpr int mmas_m() const { return channels > kMmaM && 2 * steps() <= kMaxFragments ? 2 : 1; }
  constexpr int blocks_per_sm() const { return mmas_m() * steps() <= kMaxFragmentsOfThreeBlocks ? 3 : 2; }
  /// A thread's neighbouring channels.
  constexpr int lanes() const { return 2 * mmas_m(); }
  constexpr int chunks() const { return (channels + kMmaM * mmas_m() - 1) / (kMmaM * mmas_m()); }
  constexpr int chunks_per_block() const { return chunks() % 4 == 0 ? 4 : chunks() % 2 == 0 ? 2 : 1; }

  constexpr int strip_width() const { return (kMmasN * kMmaN - pool_taps_x) / kPoolStride + 1; }
  constexpr int tile_width() const { return kWarps / chunks_per_block() * strip_width(); }
  /// It is even, so that each row starts at a whole word.
  constexpr int patch_width() const {
    const int last_window = ((tile_width() - strip_width()) * kPoolStride + kMmasN * kMmaN - 1) * stride_x;
    const int width = last_window + (tap_row_vectors() * kVectorBytes + pixel_bytes() - 1) / pixel_bytes();
    return width + width % 2;
  }
  constexpr int patch_row_bytes() const { return patch_width() * pixel_bytes(); }
  constexpr int patch_height(int tile_height) const {
    return ((tile_height - 1) * kPoolStride + pool_taps_y - 1) * stride_y + taps_y;
  }
};

}  // namespace steppe
