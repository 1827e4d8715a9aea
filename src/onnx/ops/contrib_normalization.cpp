// The normalisations that ONNX Runtime's optimiser fuses with the sums before them.
#include "onnx/ops/quantization.h"
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

OnnxNode::Settings transformer_epsilon(OnnxNode& node) {
  return {{"epsilon", static_cast<float>(node.real("epsilon", 1e-12))}};
}

/// The input plus its optional `bias` and the skip connection, in the order of the graph that was fused.
Value sum_with_skip(Builder& b, OnnxNode& node, int bias) {
  const Value x = require_float(node.input(0, 2));
  const Value biased = with_bias(b, x, node.optional_input(bias));
  return biased + fit(b, node.input(1), x.shape());
}

Values lower_skip_layer_normalization(Builder& b, OnnxNode& node) {
  const Value x = sum_with_skip(b, node, 4);
  Values outputs =
      node.call(b, "LayerNormalization", {x, node.input(2), node.optional_input(3)}, transformer_epsilon(node));
  outputs.push_back(x);
  return outputs;
}

/// The result, and one over the root of the mean square.
Values simplified_normalization(Builder& b, OnnxNode& node, Value x, Value scale, int axis, double epsilon) {
  const OnnxNode::Settings settings{{"axis", axis}, {"epsilon", static_cast<float>(epsilon)}};
  const Value y = node.call(b, "RMSNormalization", {x, scale}, settings)[0];
  const Value wide = widened(b, x);
  const Value inverse = power(b, mean(b, wide * wide, axis_range(axis, x.rank())) + epsilon, -0.5);
  return {y, b.cast(inverse, DType::kFloat32)};
}

Values lower_simplified_layer_normalization(Builder& b, OnnxNode& node) {
  node.ignore("stash_type");
  const Value x = node.input(0, 1);
  return simplified_normalization(b, node, x, node.input(1), node.axis("axis", x.rank(), -1),
                                  node.real("epsilon", 1e-5));
}

Values lower_skip_simplified_layer_normalization(Builder& b, OnnxNode& node) {
  const Value x = sum_with_skip(b, node, 3);
  const Values results = simplified_normalization(b, node, x, node.input(2), x.rank() - 1, node.real("epsilon", 1e-12));
  return {b.cast(results[0], x.dtype()), b.known(DType::kFloat32, results[1].shape(), {0}), results[1], x};
}

/// `parameter` gives the inputs 2 to 6 as floats: the three tables, the scale and the bias. It takes the rows wanted.
Values embed_and_normalize(Builder& b, OnnxNode& node, Value positions,
                           const std::function<Value(int, Value)>& parameter) {
  const Value ids = node.input(0, 2, 2);
  const Shape& shape = ids.shape();
  if (!positions) {
    const Dim& rows = node.input(3, 2, 2).dim(0);
    b.require(less_equal(shape[1], rows), "there are {} tokens, but embeddings for {} positions.", {shape[1], rows});
    positions = b.iota(shape[1], 1, 2);
  }
  Value x = parameter(2, ids);
  if (node.optional_input(1)) x = x + fit(b, parameter(4, node.input(1, 2, 2)), x.shape());
  x = x + fit(b, parameter(3, positions), x.shape());
  const Value y =
      node.call(b, "LayerNormalization", {x, parameter(5, {}), parameter(6, {})}, transformer_epsilon(node))[0];
  Value lengths = b.known(DType::kInt32, {shape[0]}, {0});
  if (node.optional_input(7)) {
    const Value mask = b.expand(require_integer(node.input(7, 2, 2), "the mask"), shape);
    lengths = b.squeeze(sum(b, b.cast(b.equal(mask, like(b, mask, 1)), DType::kInt32), {1}), {1});
  }
  return {y, lengths, x};
}

Value embedding_rows(Builder& b, OnnxNode& node, int table, Value rows) {
  return rows ? b.take(node.input(table, 2, 2), 0, rows, /*checked=*/true) : node.input(table, 1, 1);
}

Values lower_embed_layer_normalization(Builder& b, OnnxNode& node) {
  node.ignore("mask_index_type");
  return embed_and_normalize(b, node, node.optional_input(8) ? node.input(8, 2, 2) : Value(),
                             [&](int index, Value rows) { return embedding_rows(b, node, index, rows); });
}

Values lower_quantized_embed_layer_normalization(Builder& b, OnnxNode& node) {
  return embed_and_normalize(b, node, {}, [&](int index, Value rows) {
    return dequantized(b, embedding_rows(b, node, index, rows), as_scalar(b, node.input(index + 6), "a scale"),
                       as_scalar(b, node.input(index + 11), "a zero point"));
  });
}

/// `x` has the node's own layout.
Value normalize_groups(Builder& b, OnnxNode& node, Value x) {
  const bool is_last = node.flag("channels_last", true);
  const Values inputs{widened(b, is_last ? channels_first(b, x) : x), node.input(1), node.input(2)};
  Value y = node.delegate(b, "GroupNormalization", inputs, {{"num_groups", node.integer("groups")}})[0];
  const std::int64_t activation = node.integer("activation");
  if (activation != 0 && activation != 1)
    invalid("activation is {}, but must be 0 for none or 1 for SiLU.", activation);
  if (activation == 1) y = y * unary(b, MapOp::kSigmoid, y);
  return b.cast(is_last ? channels_last(b, y) : y, x.dtype());
}

Value lower_group_norm(Builder& b, OnnxNode& node) {
  return normalize_groups(b, node, require_float(node.input(0, 4, 4)));
}

Values lower_skip_group_norm(Builder& b, OnnxNode& node) {
  const bool is_last = node.flag("channels_last", true);
  const auto with_channels_last = [&](Value x) { return is_last ? x : channels_last(b, x); };
  const Value x = with_channels_last(require_float(node.input(0, 4, 4)));
  const Value skip =
      node.input(3).rank() == 2 ? b.unsqueeze(node.input(3), {1, 2}) : with_channels_last(node.input(3, 4, 4));
  Value total = with_bias(b, x, node.optional_input(4)) + fit(b, skip, x.shape());
  if (!is_last) total = channels_first(b, total);
  return {normalize_groups(b, node, total), total};
}

}  // namespace

Operators contrib_normalization_operators() {
  return {
      {"SimplifiedLayerNormalization", 1, lower_simplified_layer_normalization, "ONNX Runtime's RMSNormalization."},
      {"com.microsoft.EmbedLayerNormalization", 1, lower_embed_layer_normalization},
      {"com.microsoft.GroupNorm", 1, lower_group_norm},
      {"com.microsoft.QEmbedLayerNormalization", 1, lower_quantized_embed_layer_normalization},
      {"com.microsoft.SkipGroupNorm", 1, lower_skip_group_norm},
      {"com.microsoft.SkipLayerNormalization", 1, lower_skip_layer_normalization},
      {"com.microsoft.SkipSimplifiedLayerNormalization", 1, lower_skip_simplified_layer_normalization},
  };
}

}  // namespace steppe::onnx
