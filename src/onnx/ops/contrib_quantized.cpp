// What ONNX Runtime's quantisers write for 8-bit activations. Products are exact in int32, and the rest is float32.
#include "onnx/ops/quantization.h"
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

/// Null if the node leaves it out.
Value optional_scalar(Builder& b, OnnxNode& node, int index) {
  return node.optional_input(index) ? as_scalar(b, node.input(index), fmt::format("input {}", index)) : Value();
}

/// Input `index`, which its scale and its optional zero point follow, as floats.
Value real_input(Builder& b, OnnxNode& node, int index) {
  const Value x = require_integer(node.input(index), fmt::format("input {}", index));
  const Value scale = as_scalar(b, node.input(index + 1), "a scale");
  return dequantized(b, x, scale, optional_scalar(b, node, index + 2));
}

/// `y` in the steps of the scale at input `index`, which an optional zero point follows. `dtype` is that of the inputs.
Value quantized_result(Builder& b, OnnxNode& node, Value y, int index, DType dtype) {
  const Value scaled = y / b.cast(as_scalar(b, node.input(index), "the result's scale"), y.dtype());
  const Value zero_point = optional_scalar(b, node, index + 1);
  return quantized(b, scaled, zero_point ? zero_point : b.scalar(dtype, 0));
}

template <MapOp kOp>
Value lower_qlinear_binary(Builder& b, OnnxNode& node) {
  return quantized_result(b, node, b.map(kOp, {real_input(b, node, 0), real_input(b, node, 3)}), 6,
                          node.input(0).dtype());
}

/// The standard operator `op_type` between a dequantisation and a quantisation.
Value qlinear_unary(Builder& b, OnnxNode& node, std::string_view op_type, bool has_channels_last = false) {
  if (has_channels_last) node.input(0, 3);
  const Value x = real_input(b, node, 0);
  const Value y = node.delegate(b, op_type, {has_channels_last ? channels_first(b, x) : x})[0];
  return quantized_result(b, node, has_channels_last ? channels_last(b, y) : y, 3, node.input(0).dtype());
}

Value lower_qlinear_sigmoid(Builder& b, OnnxNode& node) { return qlinear_unary(b, node, "Sigmoid"); }
Value lower_qlinear_leaky_relu(Builder& b, OnnxNode& node) { return qlinear_unary(b, node, "LeakyRelu"); }

Value lower_qlinear_average_pool(Builder& b, OnnxNode& node) {
  return qlinear_unary(b, node, "AveragePool", node.flag("channels_last"));
}

Value lower_qlinear_global_average_pool(Builder& b, OnnxNode& node) {
  return qlinear_unary(b, node, "GlobalAveragePool", node.flag("channels_last"));
}

Value lower_qlinear_softmax(Builder& b, OnnxNode& node) {
  const Value x = real_input(b, node, 0);
  const int axis = node.axis("axis", x.rank(), -1);
  const Value y = softmax(b, x, node.integer("opset") < 13 ? axis_range(axis, x.rank()) : Axes{axis});
  return quantized_result(b, node, y, 3, node.input(0).dtype());
}

Value lower_qlinear_where(Builder& b, OnnxNode& node) {
  const Value if_true = real_input(b, node, 1);
  return quantized_result(b, node, b.select(node.input(0), if_true, real_input(b, node, 4)), 7, node.input(1).dtype());
}

Value lower_qlinear_concat(Builder& b, OnnxNode& node) {
  const DType dtype = node.input(2).dtype();
  Values parts;
  for (int i = 2; i < node.input_count(); i += 3)
    parts.push_back(quantized_result(b, node, real_input(b, node, i), 0, dtype));
  return node.delegate(b, "Concat", parts)[0];
}

/// The `sums` of a product as floats. The right operand's scale may have an entry for each column.
Value scaled_sums(Builder& b, Value sums, Value left_scale, Value right_scale) {
  const auto factor = [&](Value scale) { return fit(b, widened(b, require_float(scale)), sums.shape()); };
  return dequantized(b, sums, factor(left_scale) * factor(right_scale), {});
}

Value lower_quantized_gemm(Builder& b, OnnxNode& node) {
  const auto operand = [&](int index, std::string_view transposed) {
    return node.flag(transposed) ? b.transpose(node.input(index, 2, 2), {1, 0}) : node.input(index, 2, 2);
  };
  const Values operands{operand(0, "transA"), operand(3, "transB"), optional_scalar(b, node, 2),
                        node.optional_input(5)};
  Value sums = node.call(b, "MatMulInteger", operands)[0];
  if (const Value addend = node.optional_input(6)) sums = sums + fit(b, addend, sums.shape());
  const Value y = scaled_sums(b, sums, as_scalar(b, node.input(1), "a_scale") * node.real("alpha", 1), node.input(4));
  return node.optional_input(7) ? quantized_result(b, node, y, 7, node.input(0).dtype()) : y;
}

Value lower_matmul_integer_to_float(Builder& b, OnnxNode& node) {
  const Values operands{node.input(0, 1), node.input(1, 2), node.optional_input(4), node.optional_input(5)};
  const Value y = scaled_sums(b, node.call(b, "MatMulInteger", operands)[0], node.input(2), node.input(3));
  return with_bias(b, b.cast(y, node.input(2).dtype()), node.optional_input(6));
}

Value lower_dynamic_quantize_matmul(Builder& b, OnnxNode& node) {
  const Values left = node.call(b, "DynamicQuantizeLinear", {node.input(0, 1)});
  const Value sums = node.call(b, "MatMulInteger", {left[0], node.input(1, 2), left[2], node.optional_input(3)})[0];
  return with_bias(b, scaled_sums(b, sums, left[1], node.input(2)), node.optional_input(4));
}

// ONNX Runtime also quantises the state at every step. Leaving it exact lets the Recurrence kernel run the layer.
Values lower_dynamic_quantize_lstm(Builder& b, OnnxNode& node) {
  const auto weights = [&](int index, int scale) {
    const Value steps = require_integer(node.input(index, 3, 3), "the weights");  // [directions, features, gates].
    const auto per_gate = [&](int which) {
      const Value given = node.input(which, 1, 2);
      return fit(b, b.unsqueeze(given, given.rank() == 1 ? Axes{1, 2} : Axes{1}), steps.shape());
    };
    const Value factor = per_gate(scale);
    return b.move_axis(dequantized(b, steps, factor, per_gate(scale + 1)), 2, 1);
  };
  const Values x = node.call(b, "DynamicQuantizeLinear", {node.input(0, 3, 3)});
  Values inputs{dequantized(b, x[0], x[1], x[2]), weights(1, 8), weights(2, 10)};
  for (int index = 3; index < 8; ++index) inputs.push_back(node.optional_input(index));
  return node.delegate(b, "LSTM", inputs);
}

}  // namespace

Operators contrib_quantized_operators() {
  return {
      {"com.microsoft.DynamicQuantizeLSTM", 1, lower_dynamic_quantize_lstm,
       "The input is quantised, but unlike in ONNX Runtime the state is not."},
      {"com.microsoft.DynamicQuantizeMatMul", 1, lower_dynamic_quantize_matmul},
      {"com.microsoft.MatMulIntegerToFloat", 1, lower_matmul_integer_to_float},
      {"com.microsoft.QGemm", 1, lower_quantized_gemm},
      {"com.microsoft.QLinearAdd", 1, lower_qlinear_binary<MapOp::kAdd>},
      {"com.microsoft.QLinearAveragePool", 1, lower_qlinear_average_pool},
      {"com.microsoft.QLinearConcat", 1, lower_qlinear_concat},
      {"com.microsoft.QLinearGlobalAveragePool", 1, lower_qlinear_global_average_pool},
      {"com.microsoft.QLinearLeakyRelu", 1, lower_qlinear_leaky_relu},
      {"com.microsoft.QLinearMul", 1, lower_qlinear_binary<MapOp::kMul>},
      {"com.microsoft.QLinearSigmoid", 1, lower_qlinear_sigmoid},
      {"com.microsoft.QLinearSoftmax", 1, lower_qlinear_softmax},
      {"com.microsoft.QLinearWhere", 1, lower_qlinear_where},
  };
}

}  // namespace steppe::onnx
