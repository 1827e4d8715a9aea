// The mma.sync attention kernel's shared memory. Host and device both compile this file.
#pragma once

#include "attention_problem.cuh"

namespace steppe {

/// Where a block's queries stay while the keys pass.
enum class QueriesIn {
  kRegisters,
  kSharedMemory,
  /// They are loaded again for each tile, a vector for two instructions at a time.
  kGlobalMemory,
};

/// Rows are padded, which spreads a warp's reads over the banks.
///
///     | one or two stages | Q [tile M, key pitch], if it stays in shared memory |
///     a stage: | K [tile N, key pitch] | V [tile N, value pitch] | `Score::Columns` [tile N] |
struct AttentionStage {
  int element_bytes;
  int head_size;
  int value_size;
  QueriesIn queries_in;

  constexpr bool keeps_queries() const { return queries_in != QueriesIn::kGlobalMemory; }
  constexpr int key_bytes() const {
    const int multiple = keeps_queries() ? kMmaKBytes : 2 * kMmaKBytes;
    return (head_size * element_bytes + multiple - 1) / multiple * multiple;
  }
  /// Instructions along N in the product with the values. ldmatrix loads two.
  constexpr int value_mmas_n() const { return (value_slice_size(value_size) + 15) / 16 * 2; }
  constexpr int value_bytes() const { return value_mmas_n() * 8 * element_bytes; }
  constexpr int key_pitch() const {
    return keeps_queries() ? key_bytes() + kVectorBytes : key_bytes() / 128 * 128 + 64;
  }
  constexpr int value_pitch() const { return value_bytes() + kVectorBytes; }
  constexpr int bytes_per_key(int column_bytes) const { return key_pitch() + value_pitch() + column_bytes; }
};

}  // namespace steppe
