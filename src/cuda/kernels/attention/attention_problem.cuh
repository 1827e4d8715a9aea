// What every attention kernel is told. Host and device both compile this file.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

struct AttentionProblem {
  int queries = 0;
  int keys = 0;
  /// Of q kᵀ. It is positive.
  float scale = 1;
  Divisor query_tiles;
  Divisor batch;
  /// Under a causal mask the last queries have the most work, so they go first, for the whole batch. Otherwise a head's
  /// tiles follow each other, and share its keys in L2.
  int is_query_major = 0;
};

/// A thread keeps its part of a row of the result in registers. Wider values are cut into slices, each of which
/// computes the scores again.
constexpr int kMaxValueSlice = 256;
constexpr int value_slices(int value_size) { return (value_size + kMaxValueSlice - 1) / kMaxValueSlice; }
constexpr int value_slice_size(int value_size) {
  const int slices = value_slices(value_size);
  return slices == 1 ? value_size : (value_size + 64 * slices - 1) / (64 * slices) * 64;
}

}  // namespace steppe
