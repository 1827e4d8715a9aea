#pragma once

#include <cstdint>

#include "ir/graph.h"

namespace steppe::cpu {

/// A `prim::Moments` of the dense `x` [outer, length, channels].
void run_moments(const prim::Moments& moments, const float* x, std::int64_t outer, std::int64_t length,
                 std::int64_t channels, float* result, int threads);

}  // namespace steppe::cpu
