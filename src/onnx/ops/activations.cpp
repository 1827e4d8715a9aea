// Activation functions, Softmax among them.
#include <limits>
#include <numbers>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

using Formula = Value (*)(Builder&, OnnxNode&, Value);

/// Applies a formula of several steps, rounding only its result.
template <Formula kFormula>
Value lower_formula(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return b.cast(kFormula(b, node, as_real(b, x)), x.dtype());
}

/// The first input's activation, times the second input.
template <Formula kFormula>
Value lower_gated(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return b.cast(kFormula(b, node, as_real(b, x)) * as_real(b, node.input(1)), x.dtype());
}

Value where_negative(Builder& b, Value x, Value instead) { return b.select(b.less(x, like(b, x, 0)), instead, x); }
Value unit_clamp(Builder& b, Value x) { return clamp(b, x, like(b, x, 0), like(b, x, 1)); }

Value celu(Builder& b, OnnxNode& node, Value x) {
  const double alpha = node.real("alpha", 1);
  return where_negative(b, x, unary(b, MapOp::kExpm1, x / alpha) * alpha);
}

Value elu(Builder& b, OnnxNode& node, Value x) {
  return where_negative(b, x, unary(b, MapOp::kExpm1, x) * node.real("alpha", 1));
}

Value gelu(Builder& b, OnnxNode& node, Value x) {
  const Value step =
      node.choice("approximate", {"none", "tanh"}) == "none"
          ? unary(b, MapOp::kErf, x * (1 / std::numbers::sqrt2))
          : unary(b, MapOp::kTanh, (x + x * x * x * 0.044715) * (std::numbers::sqrt2 * std::numbers::inv_sqrtpi));
  return x * 0.5 * (step + 1);
}

Value hard_sigmoid(Builder& b, OnnxNode& node, Value x) {
  return unit_clamp(b, x * node.real("alpha", 0.2) + node.real("beta", 0.5));
}

Value hard_swish(Builder& b, OnnxNode& /*node*/, Value x) { return x * unit_clamp(b, x * (1.0 / 6) + 0.5); }
Value leaky_relu(Builder& b, OnnxNode& node, Value x) { return where_negative(b, x, x * node.real("alpha", 0.01)); }

Value selu(Builder& b, OnnxNode& node, Value x) {
  const bool rounded = node.opset() < 6;
  const double alpha = node.real("alpha", rounded ? 1.6732 : 1.67326319217681884765625);
  const double gamma = node.real("gamma", rounded ? 1.0507 : 1.05070102214813232421875);
  return where_negative(b, x, unary(b, MapOp::kExpm1, x) * alpha) * gamma;
}

Value shrink(Builder& b, OnnxNode& node, Value x) {
  const double bias = node.real("bias", 0);
  const Value threshold = like(b, x, node.real("lambd", 0.5));
  return b.select(b.less(x, -threshold), x + bias, b.select(b.less(threshold, x), x - bias, like(b, x, 0)));
}

/// log(1 + exp(x)), in a form that cannot overflow.
Value softplus(Builder& b, OnnxNode& /*node*/, Value x) {
  return b.max(x, like(b, x, 0)) + unary(b, MapOp::kLog1p, unary(b, MapOp::kExp, -unary(b, MapOp::kAbs, x)));
}

Value mish(Builder& b, OnnxNode& node, Value x) { return x * unary(b, MapOp::kTanh, softplus(b, node, x)); }
Value softsign(Builder& b, OnnxNode& /*node*/, Value x) { return x / (unary(b, MapOp::kAbs, x) + 1); }
Value swish(Builder& b, OnnxNode& node, Value x) { return x * unary(b, MapOp::kSigmoid, x * node.real("alpha", 1)); }

Value thresholded_relu(Builder& b, OnnxNode& node, Value x) {
  return b.select(b.less(like(b, x, node.real("alpha", 1)), x), x, like(b, x, 0));
}

Value lower_relu(Builder& b, OnnxNode& node) { return b.max(node.input(0), like(b, node.input(0), 0)); }
Value lower_sigmoid(Builder& b, OnnxNode& node) { return unary(b, MapOp::kSigmoid, node.input(0)); }

Value lower_prelu(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  Value slope = node.input(1);
  // Before opset 7, a vector has a slope for each channel.
  if (node.opset() < 7 && slope.rank() == 1) slope = b.unsqueeze(slope, axis_range(1, x.rank() - 1));
  return where_negative(b, x, x * slope);
}

Value lower_clip(Builder& b, OnnxNode& node) {
  Value x = node.input(0);
  if (node.opset() < 11) {
    constexpr double kMost = std::numeric_limits<float>::max();
    return clamp(b, x, like(b, x, node.real("min", -kMost)), like(b, x, node.real("max", kMost)));
  }
  if (const Value low = node.optional_input(1)) x = b.max(x, as_scalar(b, low, "min"));
  if (const Value high = node.optional_input(2)) x = b.min(x, as_scalar(b, high, "max"));
  return x;
}

/// Before opset 13, Softmax and its kin span every axis from `axis` to the last; since then, `axis` alone.
Axes spanned_axes(OnnxNode& node) {
  const int rank = require_float(node.input(0)).rank();
  if (node.opset() >= 13) return {node.axis("axis", rank, -1)};
  return axis_range(node.axis("axis", rank, 1), rank);
}

Value lower_softmax(Builder& b, OnnxNode& node) { return softmax(b, node.input(0), spanned_axes(node)); }
Value lower_log_softmax(Builder& b, OnnxNode& node) { return log_softmax(b, node.input(0), spanned_axes(node)); }

Value lower_hardmax(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Axes axes = spanned_axes(node);
  const int axis = axes.front();
  const Value rows = merge_axes(b, x, axis, axes.back() + 1);
  const Value peak = place_of_extreme(b, MapOp::kMax, rows, axis, /*last=*/false);
  return b.reshape(b.cast(b.equal(b.iota(rows.dim(axis), axis, rows.rank()), peak), x.dtype()), x.shape());
}

}  // namespace

Operators activation_operators() {
  return {
      {"Celu", 12, lower_formula<celu>},
      {"Clip", 1, lower_clip},
      {"Elu", 1, lower_formula<elu>},
      {"GeGLU", 29, lower_gated<gelu>},
      {"Gelu", 20, lower_formula<gelu>},
      {"HardSigmoid", 1, lower_formula<hard_sigmoid>},
      {"HardSwish", 14, lower_formula<hard_swish>},
      {"Hardmax", 1, lower_hardmax},
      {"LeakyRelu", 1, lower_formula<leaky_relu>},
      {"LogSoftmax", 1, lower_log_softmax},
      {"Mish", 18, lower_formula<mish>},
      {"PRelu", 1, lower_prelu},
      {"Relu", 1, lower_relu},
      {"Selu", 1, lower_formula<selu>},
      {"Shrink", 9, lower_formula<shrink>},
      {"Sigmoid", 1, lower_sigmoid},
      {"Softmax", 1, lower_softmax},
      {"Softplus", 1, lower_formula<softplus>},
      {"Softsign", 1, lower_formula<softsign>},
      {"SwiGLU", 28, lower_gated<swish>},
      {"Swish", 24, lower_formula<swish>},
      {"ThresholdedRelu", 1, lower_formula<thresholded_relu>},
  };
}

}  // namespace steppe::onnx
