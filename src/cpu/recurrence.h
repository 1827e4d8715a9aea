#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace steppe::cpu {

/// The extents and dense operands of a `prim::Recurrence`.
struct RecurrentLayer {
  prim::Recurrence kind;
  std::int64_t steps = 0;
  std::int64_t batch = 0;
  std::int64_t directions = 0;
  std::int64_t width = 0;
  const float* projected = nullptr;
  const float* weight = nullptr;
  const float* bias = nullptr;
  const float* initial = nullptr;
  const std::int64_t* lengths = nullptr;
  float* result = nullptr;
};

void run_recurrence(const RecurrentLayer& layer, int threads);

}  // namespace steppe::cpu
