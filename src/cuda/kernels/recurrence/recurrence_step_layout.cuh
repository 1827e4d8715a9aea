// The blocks and shared memory of one step of a wide recurrent layer. Host and device both compile this file.
#pragma once

#include "launch.cuh"

namespace steppe {

struct RecurrenceStepProblem {
  const float* weight = nullptr;
  const float* states = nullptr;
  long long step = 0;
};

/// A block has a few units of a few tiles of sequences. In a round, each of its warps takes one chunk of the hidden
/// state.
struct RecurrenceStepLayout {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kUnits = 8;
  static constexpr int kChunk = 16;
  static constexpr int kTileRows = 16;
  static constexpr int kTileCells = kTileRows * kUnits;

  int gates = 0;
  /// Shared memory has each warp's sums for one tile, and then the weights of the first rounds.
  int sum_bytes = kWarps * gates * kTileCells * 4;
  int round_bytes = gates * kThreads * kVectorBytes;
};

}  // namespace steppe
