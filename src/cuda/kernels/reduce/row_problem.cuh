// What a row kernel is told, and its shared memory. Host and device both compile this file.
#pragma once

#include "launch.cuh"

namespace steppe {

struct RowProblem {
  long long items = 0;
  int group = 1;  ///< The threads that share an item.
};

/// Each reduction across warps has a slot of shared memory, with a total of any type for each warp and inner item.
constexpr int row_slot_bytes(int threads, int inner) { return threads / kWarpSize * inner * 8; }

}  // namespace steppe
