// The experimental operators that ONNX withdrew at opset 10. Old files, above all from Core ML and Caffe2, have them.
#include "onnx/ops/bits.h"

namespace steppe::onnx {
namespace {

Value lower_affine(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  return b.cast(widened(b, x) * node.real("alpha", 1) + node.real("beta", 0), x.dtype());
}

Value lower_scale(Builder& /*b*/, OnnxNode& node) { return require_float(node.input(0)) * node.real("scale", 1); }

Value lower_image_scaler(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0, 4, 4));
  Value y = widened(b, x) * node.real("scale", 1);
  if (node.has("bias")) {
    const Value bias = b.cast(vector_constant(b, DType::kFloat32, node.reals("bias")), y.dtype());
    y = y + along(b, bias, 1, 4, x.dim(1), "the bias");
  }
  return b.cast(y, x.dtype());
}

/// The border is left, top, right and bottom. `scale` is a height and a width, which replace the last two.
Value lower_crop(Builder& b, OnnxNode& node) {
  Value x = node.input(0, 4, 4);
  const Integers border = node.integers("border");
  const Integers size = node.integers("scale", Integers());
  require_length(border.size(), 4, "border");
  if (!size.empty()) require_length(size.size(), 2, "scale");
  for (const Integers& list : {border, size}) {
    for (const std::int64_t entry : list) {
      if (entry < 0 || entry > Builder::kMaxExtent) invalid("a border or a size is {}, but must be an extent.", entry);
    }
  }
  for (int side = 0; side < 2; ++side) {
    const Dim& extent = x.dim(2 + side);
    const std::int64_t first = border[1 - side];
    const Dim count = size.empty() ? extent - first - border[3 - side] : size[side];
    b.require(both(less_equal(0, count), less_equal(first + count, extent)),
              "axis {} has extent {}, which is too small to crop.", {2 + side, extent});
    x = b.slice(x, 2 + side, first, count);
  }
  return x;
}

Value lower_scaled_tanh(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  return b.cast(unary(b, MapOp::kTanh, widened(b, x) * node.real("beta")) * node.real("alpha"), x.dtype());
}

Value lower_parametric_softplus(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  return b.cast(node.call(b, "Softplus", {widened(b, x) * node.real("beta")})[0] * node.real("alpha"), x.dtype());
}

Value lower_dynamic_slice(Builder& b, OnnxNode& node) {
  return node.call(b, "Slice", {node.input(0), node.input(1), node.input(2), node.optional_input(3)})[0];
}

}  // namespace

Operators withdrawn_operators() {
  constexpr std::string_view kWithdrawn = "Withdrawn from ONNX.";
  return {
      {"Affine", 1, lower_affine, kWithdrawn},
      {"Crop", 1, lower_crop, kWithdrawn},
      {"DynamicSlice", 1, lower_dynamic_slice, kWithdrawn},
      {"ImageScaler", 1, lower_image_scaler, kWithdrawn},
      {"ParametricSoftplus", 1, lower_parametric_softplus, kWithdrawn},
      {"Scale", 1, lower_scale, kWithdrawn},
      {"ScaledTanh", 1, lower_scaled_tanh, kWithdrawn},
  };
}

}  // namespace steppe::onnx
