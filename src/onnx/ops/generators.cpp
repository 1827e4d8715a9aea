// Tensors made from attributes, shapes and coordinates.
#include "onnx/ops/bits.h"
#include "onnx/ops/narrow.h"
#include "onnx/tensor_proto.h"

namespace steppe::onnx {
namespace {

OnnxValue lower_constant(Builder& b, OnnxNode& node) {
  if (node.has("value_int")) return b.scalar(node.integer("value_int"));
  if (node.has("value_float")) return b.scalar(DType::kFloat32, node.real("value_float"));
  if (node.has("value_ints")) return vector_constant(b, DType::kInt64, node.integers("value_ints"));
  if (node.has("value_floats")) return vector_constant(b, DType::kFloat32, node.reals("value_floats"));
  if (node.has("value_string") || node.has("value_strings")) unsupported("the element type string is not supported.");
  return constant_from(b, node.tensor(node.has("sparse_value") ? "sparse_value" : "value"));
}

OnnxValue lower_constant_of_shape(Builder& b, OnnxNode& node) {
  const OnnxValue fill = node.has("value") ? constant_from(b, node.tensor("value")) : b.scalar(DType::kFloat32, 0);
  return {b.expand(as_scalar(b, fill.tensor, "the value"), host_shape(b, node.input(0), "the extents")), fill.narrow};
}

Value lower_eye_like(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 2, 2);
  const Values at = coordinates(b, x.shape());
  return b.cast(b.equal(at[1] - at[0], b.scalar(node.integer("k", 0))), node.dtype("dtype", x.dtype()));
}

Dim range_length(Builder& b, Value start, Value limit, Value delta) {
  const auto host = [&](Value x) { return b.elements(x, "the bounds of the range").front(); };
  b.require(negated(host(b.equal(delta, like(b, delta, 0)))), "delta is 0, but must not be.");
  if (!is_float(start.dtype())) return max(ceil_div(host(limit) - host(start), host(delta)), 0);
  const Value steps = b.cast(limit - start, DType::kFloat64) / b.cast(delta, DType::kFloat64);
  return max(host(b.cast(unary(b, MapOp::kCeil, steps), DType::kInt64)), 0);
}

Value lower_range(Builder& b, OnnxNode& node) {
  node.ignore("stash_type");
  const Value start = widened(b, as_scalar(b, node.input(0), "start"));
  const Value limit = widened(b, as_scalar(b, node.input(1), "limit"));
  const Value delta = widened(b, as_scalar(b, node.input(2), "delta"));
  const Value steps = b.cast(b.iota(range_length(b, start, limit, delta)), start.dtype());
  return b.cast(start + steps * delta, node.input(0).dtype());
}

Value lower_one_hot(Builder& b, OnnxNode& node) {
  const Value indices = b.cast(node.input(0), DType::kInt64);
  const Dim depth = host_shape(b, as_scalar(b, b.cast(node.input(1), DType::kInt64), "the depth"), "the depth").front();
  const Value values = along(b, node.input(2), 0, 1, 2, "values");
  const int axis = node.axis("axis", indices.rank() + 1, -1);
  const Value place = b.select(b.less(indices, b.scalar(0)), indices + b.scalar(depth), indices);
  const Value is_on = b.equal(b.unsqueeze(place, {axis}), b.iota(depth, axis, indices.rank() + 1));
  return b.select(is_on, b.slice(values, 0, 1, 1), b.slice(values, 0, 0, 1));
}

}  // namespace

Operators generator_operators() {
  return {
      {"Constant", 1, lower_constant}, {"ConstantOfShape", 9, lower_constant_of_shape},
      {"EyeLike", 9, lower_eye_like},  {"OneHot", 9, lower_one_hot},
      {"Range", 11, lower_range},
  };
}

}  // namespace steppe::onnx
