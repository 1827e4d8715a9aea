// The activations, products and convolutions of com.microsoft. Each is taken apart into the standard operators.
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

Value exact_gelu(Builder& b, OnnxNode& node, Value x) { return node.call(b, "Gelu", {x})[0]; }
Value tanh_gelu(Builder& b, OnnxNode& node, Value x) { return node.call(b, "Gelu", {x}, {{"approximate", "tanh"}})[0]; }
Value biased_input(Builder& b, OnnxNode& node) { return with_bias(b, require_float(node.input(0, 1)), node.input(1)); }

Value lower_contrib_gelu(Builder& b, OnnxNode& node) { return exact_gelu(b, node, require_float(node.input(0))); }
Value lower_bias_gelu(Builder& b, OnnxNode& node) { return exact_gelu(b, node, biased_input(b, node)); }

Value lower_fast_gelu(Builder& b, OnnxNode& node) {
  return tanh_gelu(b, node, node.optional_input(1) ? biased_input(b, node) : require_float(node.input(0)));
}

Value lower_gemm_fast_gelu(Builder& b, OnnxNode& node) {
  const Value product = b.matmul(require_float(node.input(0, 1)), node.input(1, 2, 2));
  return tanh_gelu(b, node, with_bias(b, product, node.optional_input(2)));
}

Value lower_quick_gelu(Builder& b, OnnxNode& node) {
  const auto alpha = static_cast<float>(node.real("alpha", 1.702));
  return node.call(b, "Swish", {require_float(node.input(0))}, {{"alpha", alpha}})[0];
}

Value lower_bias_split_gelu(Builder& b, OnnxNode& node) {
  const Value x = biased_input(b, node);
  const int last = x.rank() - 1;
  const Dim half = floor_div(x.dim(last), 2);
  b.require(equal(half * 2, x.dim(last)), "{} channels cannot be split in two.", {x.dim(last)});
  return b.slice(x, last, 0, half) * exact_gelu(b, node, b.slice(x, last, half, half));
}

Value lower_bias_add(Builder& b, OnnxNode& node) {
  const Value x = biased_input(b, node);
  return x + fit(b, node.input(2), x.shape());
}

Value lower_fused_matmul(Builder& b, OnnxNode& node) {
  const auto operand = [&](int index, std::string_view transposed, std::string_view batch_transposed) {
    Value x = require_float(node.input(index));
    if (node.flag(batch_transposed)) x = b.move_axis(node.input(index, 3), 0, x.rank() - 2);
    return node.flag(transposed) && x.rank() > 1 ? b.move_axis(x, x.rank() - 1, x.rank() - 2) : x;
  };
  const Value left = operand(0, "transA", "transBatchA");
  return b.matmul(left, operand(1, "transB", "transBatchB")) * node.real("alpha", 1);
}

/// Applies the standard operator that the attribute `activation` names, if it is there.
Value fused_activation(Builder& b, OnnxNode& node, Value x, const OnnxNode::Settings& settings) {
  if (!node.has("activation")) return x;
  const std::string_view name =
      node.choice("activation", {"Relu", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Selu", "Sigmoid", "Softplus",
                                 "Softsign", "Tanh", "ThresholdedRelu"});
  return node.call(b, name, {x}, settings)[0];
}

Value lower_fused_gemm(Builder& b, OnnxNode& node) {
  OnnxNode::Settings settings;
  for (const std::string name : {"alpha", "beta", "gamma"}) {
    if (node.has("activation_" + name)) settings.push_back({name, static_cast<float>(node.real("activation_" + name))});
  }
  const Value y = node.delegate(b, "Gemm", {node.input(0, 2, 2), node.input(1), node.optional_input(2)})[0];
  return fused_activation(b, node, y, settings);
}

Value lower_fused_conv(Builder& b, OnnxNode& node) {
  Value y = node.delegate(b, "Conv", {node.input(0), node.input(1), node.optional_input(2)})[0];
  if (const Value addend = node.optional_input(3)) y = y + fit(b, addend, y.shape());
  const std::vector<float> given =
      node.has("activation_params") ? node.reals("activation_params") : std::vector<float>();
  if (node.has("activation") && node.text("activation") == "Clip") {
    require_length(given.size(), 2, "activation_params");
    return clamp(b, y, like(b, y, given[0]), like(b, y, given[1]));
  }
  OnnxNode::Settings settings;
  if (!given.empty()) settings.push_back({"alpha", given[0]});
  if (given.size() > 1) settings.push_back({"beta", given[1]});
  return fused_activation(b, node, y, settings);
}

Value lower_nhwc_conv(Builder& b, OnnxNode& node) {
  const Value x = channels_first(b, require_float(node.input(0, 3)));
  return with_bias(b, convolve(b, node, x, channels_first(b, node.input(1, 3))), node.optional_input(2));
}

Value lower_contrib_grid_sample(Builder& b, OnnxNode& node) {
  return node.delegate(b, "GridSample", {node.input(0), node.input(1)})[0];
}

Value lower_contrib_trilu(Builder& b, OnnxNode& node) {
  return node.delegate(b, "Trilu", {node.input(0), node.optional_input(1)})[0];
}

Value lower_memcpy(Builder& /*b*/, OnnxNode& node) { return node.input(0); }

}  // namespace

Operators contrib_fused_operators() {
  constexpr std::string_view kNoCopy = "From ONNX Runtime's optimised files. It copies nothing.";
  return {
      {"MemcpyFromHost", 1, lower_memcpy, kNoCopy},
      {"MemcpyToHost", 1, lower_memcpy, kNoCopy},
      {"com.microsoft.BiasAdd", 1, lower_bias_add},
      {"com.microsoft.BiasGelu", 1, lower_bias_gelu},
      {"com.microsoft.BiasSplitGelu", 1, lower_bias_split_gelu},
      {"com.microsoft.FastGelu", 1, lower_fast_gelu},
      {"com.microsoft.FusedConv", 1, lower_fused_conv},
      {"com.microsoft.FusedGemm", 1, lower_fused_gemm},
      {"com.microsoft.FusedMatMul", 1, lower_fused_matmul},
      {"com.microsoft.Gelu", 1, lower_contrib_gelu},
      {"com.microsoft.GemmFastGelu", 1, lower_gemm_fast_gelu},
      {"com.microsoft.GridSample", 1, lower_contrib_grid_sample},
      {"com.microsoft.NhwcConv", 1, lower_nhwc_conv},
      {"com.microsoft.QuickGelu", 1, lower_quick_gelu},
      {"com.microsoft.TransposeMatMul", 1, lower_fused_matmul},
      {"com.microsoft.Trilu", 1, lower_contrib_trilu},
  };
}

}  // namespace steppe::onnx
