// The wgmma attention kernel's tile and shared memory. Host and device both compile this file.
//
//     | barriers, key tiles, padding | stages of Q | stages of K | stages of V |
//     0                              ^ aligned to 1,024 bytes
//
//     a stage:  | panel 0 [rows, 64 elements] | panel 1 | ...      with the 128-byte swizzle, and zeros past a row's
//     end
//
// Q and K are K-major operands. V lies the same way, which for its product is N-major.
#pragma once

#include "attention_problem.cuh"

namespace steppe {

constexpr int kPanelBytes = 128;
constexpr int kPanelElements = 64;
constexpr int kMaxAttentionStages = 4;
constexpr int kMaxAttentionBatchAxes = 3;
constexpr int kAttentionHeaderBytes = 2048;

/// A producer warpgroup follows the consumers, which have 64 queries each.
struct Sm90AttentionTile {
  int warpgroups = 2;
  int tile_n = 128;  ///< Keys.
  int query_stages = 2;
  int key_stages = 2;  ///< Of K, and of V.

  static constexpr int panels(int elements) { return (elements + kPanelElements - 1) / kPanelElements; }

  constexpr int tile_m() const { return 64 * warpgroups; }
  constexpr int threads() const { return 4 * kWarpSize * (warpgroups + 1); }
  constexpr int consumer_registers() const { return warpgroups == 2 ? 232 : 160; }
  constexpr int producer_registers() const { return warpgroups == 2 ? 40 : 32; }
  constexpr int query_bytes(int head_size) const { return tile_m() * panels(head_size) * kPanelBytes; }
  constexpr int key_bytes(int head_size) const { return tile_n * panels(head_size) * kPanelBytes; }
  constexpr int value_bytes(int value_size) const { return key_bytes(value_slice_size(value_size)); }
  constexpr int shared_bytes(int head_size, int value_size) const {
    return kAttentionHeaderBytes + query_stages * query_bytes(head_size) +
           key_stages * (key_bytes(head_size) + value_bytes(value_size));
  }
};

/// The tensor maps have the axes: element, row, and then the batch's from the innermost.
struct Sm90AttentionBatch {
  Divisor extents[kMaxAttentionBatchAxes - 1];
  /// For queries, keys and values: 0 on an axis that is broadcast, as grouped heads' keys are, and otherwise 1.
  int steps[3][kMaxAttentionBatchAxes] = {};
  int work_items = 0;
};

}  // namespace steppe
