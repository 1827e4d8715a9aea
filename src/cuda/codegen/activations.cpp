#include "cuda/codegen/activations.h"

#include <algorithm>
#include <array>

namespace steppe::cuda {
namespace {

/// The constant that `x` is multiplied by to give `scaled`, or 0.
double scale_of(const Program& program, const Signature& signature, Register x, const Instruction& scaled) {
  const bool divides = applies(scaled, MapOp::kDiv);
  if (!divides && !applies(scaled, MapOp::kMul)) return 0;
  const int side = !divides && scaled.operands[1] == x ? 1 : 0;
  const double number = number_in(program[scaled.operands[1 - side]], signature).value_or(0);
  return scaled.operands[side] != x || number == 0 ? 0 : divides ? 1 / number : number;
}

std::optional<Gelu> from_factors(const Program& program, const Signature& signature, Register x,
                                 const Instruction& half, const Instruction& sum) {
  if (number_in(half, signature) != 0.5 || !applies(sum, MapOp::kAdd)) return std::nullopt;
  const int one = number_in(program[sum.operands[0]], signature) == 1 ? 0 : 1;
  const Instruction& step = program[sum.operands[1 - one]];
  if (number_in(program[sum.operands[one]], signature) != 1) return std::nullopt;
  if (applies(step, MapOp::kTanh)) return Gelu{x, MapOp::kTanh, step.operands[0]};
  const double scale = applies(step, MapOp::kErf) ? scale_of(program, signature, x, program[step.operands[0]]) : 0;
  // The polynomial's error grows with x where the scale is small.
  return scale > 0.5 && scale < 2 ? std::optional(Gelu{x, MapOp::kErf, step.operands[0], scale}) : std::nullopt;
}

}  // namespace

std::optional<double> number_in(const Instruction& instruction, const Signature& signature) {
  if (instruction.type != DType::kFloat32) return std::nullopt;
  if (instruction.code == Instruction::Code::kConstant) return as_double(instruction.immediate);
  if (instruction.code != Instruction::Code::kParameter) return std::nullopt;
  const std::optional<Bits> bits = signature.parameters[instruction.immediate].value.constant();
  return bits ? std::optional(as_double(*bits)) : std::nullopt;
}

std::optional<Gelu> as_gelu(const Program& program, const Signature& signature, Register product) {
  const Instruction& outer = program[product];
  for (int side = 0; side < 2 && applies(outer, MapOp::kMul); ++side) {
    const Instruction& inner = program[outer.operands[side]];
    if (!applies(inner, MapOp::kMul)) continue;
    std::array factors{inner.operands[0], inner.operands[1], outer.operands[1 - side]};
    std::ranges::sort(factors);
    do {
      if (const auto gelu = from_factors(program, signature, factors[0], program[factors[1]], program[factors[2]]))
        return gelu;
    } while (std::ranges::next_permutation(factors).found);
  }
  return std::nullopt;
}

std::optional<Register> as_silu(const Program& program, Register product) {
  const Instruction& outer = program[product];
  for (int side = 0; side < 2 && applies(outer, MapOp::kMul); ++side) {
    const Instruction& factor = program[outer.operands[side]];
    const Instruction& gate = factor.code == Instruction::Code::kRoundTo ? program[factor.operands[0]] : factor;
    if (applies(gate, MapOp::kSigmoid) && gate.operands[0] == outer.operands[1 - side]) return gate.operands[0];
  }
  return std::nullopt;
}

}  // namespace steppe::cuda
