// Division of a kernel's indices, in forms that cannot overflow.
//
// Kernels add and multiply indices modulo 2^32 or 2^64. A division or a comparison is therefore right only if the true
// value of its operand fits that width. An index into a tensor always fits (plan/index_range.h), but a part of one need
// not: `flat % 320 * pixels` is small, while the first term of `flat * pixels - flat / 320 * 320 * pixels` is not. So a
// remainder is an atom, never multiplied out, and a dividend is simplified only to what is proven to be no larger than
// the index, or to fit 32 bits by itself.
#pragma once

#include "ir/expr.h"

namespace steppe {

struct DivMod {
  Expr quotient;
  Expr remainder;
};

/// Rounds down. `index` is a position in some tensor, and `extent` is positive wherever the result is used.
DivMod divide_index(const Expr& index, const Expr& extent);

/// The same value, with `x / n * n + x % n` put together as `x`, and `x / n % m * n + x % n` as `x % (n * m)`.
Expr join_remainders(Expr index);

}  // namespace steppe
