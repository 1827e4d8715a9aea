// Pointwise arithmetic, comparisons, logic and casts.
#include <limits>

#include "onnx/ops/narrow.h"

namespace steppe::onnx {
namespace {

/// Before opset 7, the second operand lines up with the first from `axis`.
Values operands(Builder& b, OnnxNode& node) {
  const Value first = node.input(0);
  Value second = node.input(1);
  if (node.opset() >= 7) return {first, second};
  node.ignore("broadcast");
  if (node.has("axis")) {
    const int end = node.axis("axis", first.rank()) + second.rank();
    second = b.unsqueeze(second, axis_range(second.rank(), second.rank() + first.rank() - end));
  }
  return {first, second};
}

template <MapOp kOp>
Value lower_unary(Builder& b, OnnxNode& node) {
  return unary(b, kOp, node.input(0));
}

/// A LogSoftmax that is spelled out is as accurate as the operator.
Value lower_log(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  const auto before_cast = [](Value value) {
    const bool is_cast = value->is_map(MapOp::kCast);
    return is_cast && arithmetic_type(value->inputs[0].dtype()) == arithmetic_type(value.dtype()) ? value->inputs[0]
                                                                                                  : value;
  };
  const Value total = before_cast(x);
  const auto* reduce = total->is<prim::Reduce>() ? total->as<prim::Reduce>() : nullptr;
  if (reduce == nullptr || reduce->op != MapOp::kAdd || reduce->windowed) return unary(b, MapOp::kLog, x);
  const Value terms = before_cast(total->inputs[0]);
  if (!terms->is_map(MapOp::kExp)) return unary(b, MapOp::kLog, x);
  return b.cast(log_of_sum_of_exp(b, widened(b, terms->inputs[0]), reduce->axes), x.dtype());
}

template <MapOp kOp>
Value lower_binary(Builder& b, OnnxNode& node) {
  return b.map(kOp, operands(b, node));
}

template <MapOp kOp>
Value lower_swapped(Builder& b, OnnxNode& node) {
  const Values both = operands(b, node);
  return b.map(kOp, {both[1], both[0]});
}

template <MapOp kOp>
Value lower_variadic(Builder& b, OnnxNode& node) {
  Value result;
  for (const Value input : node.inputs()) result = result ? b.map(kOp, {result, input}) : input;
  return result;
}

/// Integers are whole already.
template <MapOp kOp>
Value lower_rounding(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return is_integer(x.dtype()) ? x : unary(b, kOp, x);
}

Value lower_mean(Builder& b, OnnxNode& node) {
  Value total;
  for (const Value input : node.inputs()) total = total ? total + widened(b, input) : widened(b, input);
  return b.cast(total / node.input_count(), node.input(0).dtype());
}

Value lower_erf(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return b.cast(unary(b, MapOp::kErf, is_float(x.dtype()) ? x : as_real(b, x)), x.dtype());
}

Value lower_reciprocal(Builder& /*b*/, OnnxNode& node) { return 1 / node.input(0); }

Value lower_sign(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Value zero = like(b, x, 0);
  return b.select(b.less(zero, x), like(b, x, 1), b.select(b.less(x, zero), like(b, x, -1), x));
}

Value lower_pow(Builder& b, OnnxNode& node) {
  const Values both = operands(b, node);
  const Value exponent = both[1];
  const DType dtype = both[0].dtype();
  const Value base = is_float(exponent.dtype()) ? as_real(b, both[0]) : widened(b, both[0]);
  if (const auto constant = uniform_constant(b.cast(exponent, DType::kFloat64)); constant && is_float(base.dtype())) {
    const Value result = b.cast(power(b, base, as_double(*constant)), dtype);
    return b.expand(result, b.broadcast_shapes(base.shape(), exponent.shape()));
  }
  return b.cast(b.map(MapOp::kPow, {base, b.cast(exponent, base.dtype())}), dtype);
}

Value lower_mod(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Value divisor = node.input(1);
  return node.flag("fmod") ? b.map(MapOp::kRem, {x, divisor}) : floor_remainder(b, x, divisor);
}

Value lower_bit_shift(Builder& b, OnnxNode& node) {
  node.text("direction");
  const bool left = node.choice("direction", {"LEFT", "RIGHT"}) == "LEFT";
  const Value x = node.input(0);
  const Value shifted = b.map(left ? MapOp::kShiftLeft : MapOp::kShiftRight, {x, node.input(1)});
  if (left || !is_signed_integer(x.dtype())) return shifted;
  // However far a negative number moves right, its sign stays.
  const Value zero = like(b, x, 0);
  return b.select(b.less(x, zero), b.min(shifted, like(b, x, -1)), shifted);
}

Value lower_is_nan(Builder& b, OnnxNode& node) { return unary(b, MapOp::kNot, b.equal(node.input(0), node.input(0))); }

Value lower_is_inf(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  const bool negative = node.flag("detect_negative", true);
  const bool positive = node.flag("detect_positive", true);
  if (!negative && !positive) return b.known(DType::kBool, x.shape(), {0});
  const Value subject = !negative ? x : positive ? unary(b, MapOp::kAbs, x) : -x;
  return b.equal(subject, like(b, x, std::numeric_limits<double>::infinity()));
}

Value lower_where(Builder& b, OnnxNode& node) { return b.select(node.input(0), node.input(1), node.input(2)); }

Value convert(Builder& b, OnnxNode& node, DType dtype) {
  // These bear only on narrow types.
  node.ignore("saturate");
  node.ignore("round_mode");
  return b.cast(node.narrow_input(0).tensor, dtype);
}

OnnxValue lower_cast(Builder& b, OnnxNode& node) {
  const NarrowType* narrow = narrow_type_of(node.integer("to"));
  return narrow != nullptr ? cast_to_narrow(b, node, node.narrow_input(0).tensor, *narrow)
                           : convert(b, node, node.dtype("to"));
}

OnnxValue lower_cast_like(Builder& b, OnnxNode& node) {
  const OnnxValue& model = node.narrow_input(1);
  return model.narrow != nullptr ? cast_to_narrow(b, node, node.narrow_input(0).tensor, *model.narrow)
                                 : convert(b, node, model.tensor.dtype());
}

}  // namespace

Operators arithmetic_operators() {
  return {
      {"Abs", 1, lower_unary<MapOp::kAbs>},
      {"Acos", 7, lower_unary<MapOp::kAcos>},
      {"Acosh", 9, lower_unary<MapOp::kAcosh>},
      {"Add", 1, lower_binary<MapOp::kAdd>},
      {"And", 1, lower_binary<MapOp::kAnd>},
      {"Asin", 7, lower_unary<MapOp::kAsin>},
      {"Asinh", 9, lower_unary<MapOp::kAsinh>},
      {"Atan", 7, lower_unary<MapOp::kAtan>},
      {"Atanh", 9, lower_unary<MapOp::kAtanh>},
      {"BitShift", 11, lower_bit_shift},
      {"BitwiseAnd", 18, lower_binary<MapOp::kAnd>},
      {"BitwiseNot", 18, lower_unary<MapOp::kNot>},
      {"BitwiseOr", 18, lower_binary<MapOp::kOr>},
      {"BitwiseXor", 18, lower_binary<MapOp::kXor>},
      {"Cast", 6, lower_cast, "A float beyond an integer type's range saturates, and NaN becomes 0."},
      {"CastLike", 15, lower_cast_like},
      {"Ceil", 1, lower_rounding<MapOp::kCeil>},
      {"Cos", 7, lower_unary<MapOp::kCos>},
      {"Cosh", 9, lower_unary<MapOp::kCosh>},
      {"Div", 1, lower_binary<MapOp::kDiv>, "An integer divided by zero is 0."},
      {"Equal", 1, lower_binary<MapOp::kEqual>},
      {"Erf", 9, lower_erf},
      {"Exp", 1, lower_unary<MapOp::kExp>},
      {"Expm1", 29, lower_unary<MapOp::kExpm1>},
      {"Floor", 1, lower_rounding<MapOp::kFloor>},
      {"Greater", 1, lower_swapped<MapOp::kLess>},
      {"GreaterOrEqual", 12, lower_swapped<MapOp::kLessEqual>},
      {"IsInf", 10, lower_is_inf},
      {"IsNaN", 9, lower_is_nan},
      {"Less", 1, lower_binary<MapOp::kLess>},
      {"LessOrEqual", 12, lower_binary<MapOp::kLessEqual>},
      {"Log", 1, lower_log},
      {"Log1p", 29, lower_unary<MapOp::kLog1p>},
      {"Max", 1, lower_variadic<MapOp::kMax>},
      {"Mean", 1, lower_mean},
      {"Min", 1, lower_variadic<MapOp::kMin>},
      {"Mod", 10, lower_mod, "An integer's remainder by zero is 0."},
      {"Mul", 1, lower_binary<MapOp::kMul>},
      {"Neg", 1, lower_unary<MapOp::kNeg>},
      {"Not", 1, lower_unary<MapOp::kNot>},
      {"Or", 1, lower_binary<MapOp::kOr>},
      {"Pow", 1, lower_pow},
      {"Reciprocal", 1, lower_reciprocal},
      {"Round", 11, lower_rounding<MapOp::kRound>},
      {"Sign", 9, lower_sign},
      {"Sin", 7, lower_unary<MapOp::kSin>},
      {"Sinh", 9, lower_unary<MapOp::kSinh>},
      {"Sqrt", 1, lower_unary<MapOp::kSqrt>},
      {"Sub", 1, lower_binary<MapOp::kSub>},
      {"Sum", 1, lower_variadic<MapOp::kAdd>},
      {"Tan", 7, lower_unary<MapOp::kTan>},
      {"Tanh", 1, lower_unary<MapOp::kTanh>},
      {"Where", 9, lower_where},
      {"Xor", 1, lower_binary<MapOp::kXor>},
  };
}

}  // namespace steppe::onnx
