// A recurrent layer's blocks and shared memory. Host and device both compile this file.
#pragma once

namespace steppe {

/// How the blocks of a cluster share a recurrent layer. Sizes are in vectors of 16 bytes.
struct RecurrenceLayout {
  static constexpr int kThreads = 256;
  /// The sequences of a cluster.
  static constexpr int kRows = 4;

  int width = 0;
  int blocks = 1;
  int units = (width + blocks - 1) / blocks;
  /// The threads that share a unit's sums.
  int slices = units >= kThreads ? 1 : units < kThreads / 16 ? 16 : kThreads / units;
  /// The 2 spread a unit's rows over all banks.
  int pitch = (units + 7) / 8 * 8 + 2;
  /// The shared memory before the weights.
  int fixed_vectors = 1 + 2 * units * blocks + slices * kRows * pitch;
};

}  // namespace steppe
