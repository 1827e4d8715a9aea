#pragma once

#include <cstdint>

#include "cuda/card.h"

namespace steppe::cuda {

/// The tensor cores of Ada and Hopper truncate sums of float8 to 14 bits. Up to a depth of 4,096 that costs far less
/// than rounding the operands does. A deeper product must promote its sums to all the bits of a float32.
inline bool needs_promotion(const OperandTraits& operand, std::int64_t depth) {
  constexpr std::int64_t kMostDepth = 4096;
  return operand.byte_product == ByteProduct::kFloat8 && depth > kMostDepth;
}

}  // namespace steppe::cuda
