// Finds GELUs and SiLUs in scalar code. Under a product, a GPU is limited by its power, and each instruction for each
// element costs about 1% of the time.
#pragma once

#include <optional>

#include "plan/program.h"

namespace steppe::cuda {

/// x / 2 * (1 + step(argument)), with the factors in any order.
struct Gelu {
  Register x;
  MapOp step;  ///< kErf or kTanh.
  Register argument;
  /// For kErf, `argument` is x times this.
  double scale = 0;
};

/// The value of a float32 constant. In a quantised layer those are parameters.
std::optional<double> number_in(const Instruction& instruction, const Signature& signature);

std::optional<Gelu> as_gelu(const Program& program, const Signature& signature, Register product);

/// x, if `product` is x * sigmoid(x), with or without a rounding of the second factor.
std::optional<Register> as_silu(const Program& program, Register product);

}  // namespace steppe::cuda
