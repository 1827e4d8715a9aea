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
  /// With several splits, each block takes `split_keys` keys and leaves its results undivided, for a second launch.
  int splits = 1;
  int split_keys = 0;
  float* partial_results = nullptr;     ///< [splits, batch, queries, `partial_pitch`]
  float* partial_statistics = nullptr;  ///< [splits, batch, queries, 2]: a row's maximum and sum.
};

/// Queries, keys and values, for the kernels that have no tensor maps.
struct AttentionOperands {
  const void* bases[3] = {};
  long long row_strides[3] = {};
};

/// A quad has the biases of a group of keys, and each of its threads one vector of them.
constexpr int kBiasGroup = 32;
constexpr int kBiasLanes = kBiasGroup / 4;

constexpr int kMostSplits = 64;
constexpr int kCombiningThreads = 128;
constexpr int partial_pitch(int value_size) { return (value_size + 1) / 2 * 2; }

/// Transposed values are padded to whole instructions of tf32.
constexpr int kTransposedKeyGroup = 8;

/// A thread keeps its part of a row of the result in registers. Wider values are cut into slices, each of which
/// computes the scores again.
constexpr int kMaxValueSlice = 256;
constexpr int value_slices(int value_size) { return (value_size + kMaxValueSlice - 1) / kMaxValueSlice; }
constexpr int value_slice_size(int value_size) {
  const int slices = value_slices(value_size);
  return slices == 1 ? value_size : (value_size + 64 * slices - 1) / (64 * slices) * 64;
}

}  // namespace steppe
