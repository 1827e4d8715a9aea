// Quantised tensors. Products are exact, in int32.
#include "onnx/ops/quantization.h"

#include <algorithm>

#include "onnx/ops/narrow.h"
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

/// A scale or zero point, ready to broadcast against `x`: one for all, for each place on the axis, or for each block.
Value spread(Builder& b, OnnxNode& node, Value parameter, Value x) {
  node.ignore("axis");
  const std::int64_t block = node.integer("block_size", 0);
  if (block < 0) invalid("block_size is {}, but must not be negative.", block);
  if (parameter.size() == 1 || (x.rank() < 2 && !node.has("axis"))) return as_scalar(b, parameter, "a scale");
  const int axis = node.axis("axis", x.rank(), 1);
  if (block == 0) return fit(b, along(b, parameter, axis, x.rank(), parameter.size(), "a scale"), x.shape());
  return per_block(b, parameter, x, axis, block);
}

OnnxValue lower_quantize_linear(Builder& b, OnnxNode& node) {
  node.ignore("saturate");  // For 8-bit floats.
  const Value x = node.input(0);
  const Value scale = spread(b, node, node.narrow_input(1).tensor, x);
  const DType precision = node.dtype("precision", arithmetic_type(scale.dtype()));
  const Value scaled = as_real(b, b.cast(x, precision) / b.cast(scale, precision));
  const NarrowType* narrow = narrow_type_of(node.integer("output_dtype", 0));
  Value zero_point = b.scalar(narrow != nullptr ? narrow->carrier() : node.dtype("output_dtype", DType::kUint8), 0);
  if (node.any_input(2)) {
    narrow = node.narrow_input(2).narrow;
    zero_point = spread(b, node, node.narrow_input(2).tensor, x);
  }
  if (narrow == nullptr) return quantized(b, scaled, zero_point);
  if (!narrow->is_integer()) return cast_to_narrow(b, node, scaled + b.cast(zero_point, scaled.dtype()), *narrow);
  const Value steps = quantized(b, scaled, zero_point);
  return {clamp(b, steps, like(b, steps, narrow->lowest()), like(b, steps, narrow->highest())), narrow};
}

Value lower_dequantize_linear(Builder& b, OnnxNode& node) {
  const OnnxValue& x = node.narrow_input(0);
  if (x.narrow == nullptr) require_integer(x.tensor, "the input");
  const Value scale = spread(b, node, require_float(node.narrow_input(1).tensor), x.tensor);
  Value zero_point;
  if (node.any_input(2)) {
    const OnnxValue& given = node.narrow_input(2);
    if (given.narrow != x.narrow) invalid("the zero point is {}, but must have the input's type.", describe(given));
    zero_point = spread(b, node, given.tensor, x.tensor);
  }
  return b.cast(dequantized(b, x.tensor, scale, zero_point), node.dtype("output_dtype", scale.dtype()));
}

Values lower_dynamic_quantize_linear(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  const Axes all = axis_range(0, x.rank());
  const Value zero = like(b, x, 0);
  const Value low = b.min(b.squeeze(b.reduce(MapOp::kMin, x, all), all), zero);
  const Value high = b.max(b.squeeze(b.reduce(MapOp::kMax, x, all), all), zero);
  const Value scale = b.select(b.equal(low, high), like(b, x, 1), (high - low) / 255);
  const Value zero_point = quantized(b, -low / scale, b.scalar(DType::kUint8, 0));
  return {quantized(b, x / scale, zero_point), scale, zero_point};
}

/// A vector laid along the axis of `x` that is `from_end` places before its last. Other ranks broadcast as they are.
Value lined_up(Builder& b, Value parameter, Value x, int from_end) {
  if (parameter.size() == 1) return b.reshape(parameter, {});
  return parameter.rank() == 1 ? b.unsqueeze(parameter, axis_range(1, 1 + std::min(from_end, x.rank() - 1)))
                               : parameter;
}

/// Input `index` less the optional input `zero_point`, which is `lined_up`.
Value centred(Builder& b, OnnxNode& node, int index, int zero_point, int from_end) {
  const Value x = b.cast(require_integer(node.input(index), "the operands"), DType::kInt32);
  const Value offset = node.optional_input(zero_point);
  return offset ? x - fit(b, lined_up(b, b.cast(offset, DType::kInt32), x, from_end), x.shape()) : x;
}

/// The last steps of a QLinear operator, whose inputs 6 and 7 are the result's scale and zero point.
Value requantized(Builder& b, OnnxNode& node, Value sums, Value left_scale, Value right_scale) {
  const auto single = [&](Value x) { return b.cast(x, DType::kFloat32); };
  const Value factor = single(left_scale) * single(right_scale) / single(lined_up(b, node.input(6), sums, 1));
  return quantized(b, single(sums) * factor, lined_up(b, node.input(7), sums, 1));
}

Value lower_matmul_integer(Builder& b, OnnxNode& node) {
  const Value left = centred(b, node, 0, 2, 1);
  return b.matmul(left, centred(b, node, 1, 3, 0));
}

Value lower_qlinear_matmul(Builder& b, OnnxNode& node) {
  const Value left = centred(b, node, 0, 2, 1);
  const Value sums = b.matmul(left, centred(b, node, 3, 5, 0));
  return requantized(b, node, sums, lined_up(b, node.input(1), sums, 1), lined_up(b, node.input(4), sums, 0));
}

Value integer_convolution(Builder& b, OnnxNode& node, int weight, int weight_zero_point) {
  const int rank = node.input(0, 3).rank();
  const Value x = centred(b, node, 0, 2, rank - 2);
  return convolve(b, node, x, centred(b, node, weight, weight_zero_point, rank - 1));
}

Value lower_conv_integer(Builder& b, OnnxNode& node) { return channels_first(b, integer_convolution(b, node, 1, 3)); }

Value lower_qlinear_conv(Builder& b, OnnxNode& node) {
  const Value sums = with_bias(b, integer_convolution(b, node, 3, 5), node.optional_input(8));
  const Value input_scale = as_scalar(b, node.input(1), "x_scale");
  return channels_first(b, requantized(b, node, sums, input_scale, fit(b, node.input(4), sums.shape())));
}

}  // namespace

Value quantized(Builder& b, Value scaled, Value zero_point) {
  const Value shifted =
      unary(b, MapOp::kRound, scaled) + b.cast(require_integer(zero_point, "the result"), scaled.dtype());
  const DType dtype = zero_point.dtype();
  if (size_of(dtype) > 1 || shifted.dtype() != DType::kFloat32) return saturated(b, shifted, dtype);
  return unary(b, dtype == DType::kInt8 ? MapOp::kToInt8 : MapOp::kToUint8, shifted);
}

Value dequantized(Builder& b, Value x, Value scale, Value zero_point) {
  const Value factor = widened(b, require_float(scale));
  const DType exact = is_float(x.dtype()) ? factor.dtype() : DType::kInt32;
  const Value steps = zero_point ? b.cast(x, exact) - b.cast(zero_point, exact) : b.cast(x, exact);
  return b.cast(steps, factor.dtype()) * factor;
}

Value per_block(Builder& b, Value parameter, Value x, int axis, std::int64_t block) {
  if (block < 1 || block > Builder::kMaxExtent) invalid("block_size is {}, but must be a positive extent.", block);
  Shape blocks = x.shape();
  blocks[axis] = ceil_div(x.dim(axis), block);
  if (parameter.rank() != x.rank() || provably_different(parameter.dim(axis), blocks[axis])) {
    invalid("a scale or zero point has the shape {}, but blocks of {} along axis {} need {}.",
            to_string(parameter.shape()), block, axis, to_string(blocks));
  }
  const Value place = b.iota(x.dim(axis)) / b.scalar(block);
  return b.take(b.expand(parameter, blocks), axis, place, /*checked=*/false);
}

Operators quantization_operators() {
  return {
      {"ConvInteger", 10, lower_conv_integer},
      {"DequantizeLinear", 10, lower_dequantize_linear},
      {"DynamicQuantizeLinear", 11, lower_dynamic_quantize_linear},
      {"MatMulInteger", 10, lower_matmul_integer},
      {"QLinearConv", 10, lower_qlinear_conv},
      {"QLinearMatMul", 10, lower_qlinear_matmul},
      {"QuantizeLinear", 10, lower_quantize_linear},
      {"com.microsoft.DequantizeLinear", 1, lower_dequantize_linear},
      {"com.microsoft.QuantizeLinear", 1, lower_quantize_linear},
  };
}

}  // namespace steppe::onnx
