// Exact products of uint8 by int8 on x86 processors that have AVX2 but no VNNI, where oneDNN's saturate.
#pragma once

#include "cpu/matrix_problem.h"

namespace steppe::cpu {

/// A copy of the weight in the order in which `multiply_bytes` reads it, which pays if the weight is constant.
Tensor weight_in_panels(const MatrixCall& call);

/// No operand is empty. `panels` may be null.
void multiply_bytes(const MatrixCall& call, const Tensor* panels);

}  // namespace steppe::cpu
