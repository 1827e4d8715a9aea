// The decoding kernel's problem and shared memory. Host and device both compile this file.
#pragma once

#include "attention_problem.cuh"

namespace steppe {

/// A block's rows are the queries of all the heads that share its keys, or so many of those.
constexpr int kDecodingRows = 8;

struct DecodingProblem {
  /// The heads that share their keys and values. They are neighbours in the batch.
  Divisor group;
  Divisor row_tiles;
  /// The blocks of a cluster split the keys, and the first combines their results.
  Divisor cluster;
};

/// A partial result is a row's values, and then a vector with its maximum and its sum.
///
///     shared memory:  | barrier | partial results [block of the cluster, row] | partial results [warp, row] |
struct DecodingLayout {
  int element_bytes;
  int head_size;
  int value_size;

  /// What a warp takes at a time: about 8 KiB, and whole instructions.
  constexpr int tile_keys() const {
    const int fitting = 8192 / ((head_size + value_size) * element_bytes);
    return fitting >= 32 ? 32 : fitting >= 16 || element_bytes == 2 ? 16 : 8;
  }
  /// As many as the registers allow, and at least as many as a cluster has blocks.
  constexpr int most_warps() const { return head_size + value_size > 128 ? 8 : 12; }
  constexpr int row_bytes() const { return value_size * 4 + kVectorBytes; }
  constexpr int shared_bytes(int warps, int cluster) const {
    return kVectorBytes + (cluster + warps) * kDecodingRows * row_bytes();
  }
};

}  // namespace steppe
