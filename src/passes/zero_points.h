// Kernels multiply codes as they are, and pad with the code 0. Over the terms that are not padding,
//
//   Σ (x - a)(w - b) = Σ x w - a Σ (w - b) - b Σ x.
#pragma once

#include <functional>

#include "ir/builder.h"

namespace steppe {

/// An operand that is `codes` less `zero_point`. That is int32 of the same rank, broadcasts, and may be missing.
struct CentredCodes {
  Value codes;
  Value zero_point;
};

/// Σ x w, for a Conv or MatMul and its operands.
using CodeSums = std::function<Value(const Primitive&, Value, Value)>;

/// The int32 result of the Conv or MatMul `product` on these operands, whose zero points do not vary along a sum.
/// With `may_copy_x`, padding x with its zero point costs little.
Value centred_product(const Node& product, CentredCodes x, const CentredCodes& weight, bool may_copy_x,
                      const CodeSums& code_sums);

}  // namespace steppe
