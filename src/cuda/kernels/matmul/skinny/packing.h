// Lays out a quantised weight for the skinny kernel: see `SkinnyStorage::kCodes`. Packing is made of ordinary nodes,
// which the setup steps compute.
#pragma once

#include "cuda/card.h"

namespace steppe::cuda::skinny {

/// A `prim::QuantizedMatMul`, or nothing if the kernel does not take it.
Value quantized_matmul(const MatrixWork& work, const QuantizedWeight& weight, const OperandTraits& operand);

}  // namespace steppe::cuda::skinny
