// The parts of transformers that ONNX has operators for.
#include "onnx/ops/attention.h"

#include <limits>

namespace steppe::onnx {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

/// Input `index` as [batch, heads, sequence, head size]. At rank 3 its heads are merged, and `attribute` counts them.
Value with_heads(Builder& b, OnnxNode& node, int index, std::string_view attribute) {
  const int rank = node.input(0, 3, 4).rank();
  const Value x = require_float(node.input(index, rank, rank));
  node.ignore(attribute);
  return rank == 4 ? x : split_heads(b, x, head_count(node, attribute));
}

/// `x` [batch, heads, sequence, head size] in the form of the node's first input.
Value like_first_input(Builder& b, OnnxNode& node, Value x) {
  x = b.cast(x, node.input(0).dtype());
  return node.input(0).rank() == 4 ? x : merge_heads(b, x);
}

/// What is added to scores of `shape`: the caller's mask, and minus infinity where a query may not see a key.
Value attention_bias(Builder& b, OnnxNode& node, const Shape& shape, DType dtype) {
  Value bias = b.known(dtype, Shape(4, 1), {0});
  const auto allow = [&](Value condition) { bias = b.select(condition, bias, b.scalar(dtype, kMasked)); };
  if (node.optional_input(3)) {
    Value mask = node.input(3, 1, 4);
    const bool is_boolean = mask.dtype() == DType::kBool;
    Shape after(mask.rank());
    if (node.opset() >= 24 || mask.dim(-1) != 1) after.back() = max(shape[3] - mask.dim(-1), 0);
    if (!is_boolean) mask = b.cast(mask, dtype);
    mask = fit(b, b.pad(mask, Shape(mask.rank()), after, like(b, mask, is_boolean ? 0 : kMasked)), shape);
    if (is_boolean) {
      allow(mask);
    } else {
      bias = mask;
    }
  }
  const Values at = coordinates(b, shape);
  // The queries are the last of the keys that there are.
  Value position = at[2];
  if (const Value past = node.optional_input(4)) position = position + b.scalar(past.dim(2));
  if (const Value given = node.optional_input(6)) {
    const Value lengths = along(b, given, 0, 4, shape[0], "nonpad_kv_seqlen");
    position = position + (lengths - b.scalar(shape[2]));
    allow(b.less(at[3], lengths));
  }
  if (node.flag("is_causal")) allow(b.less_equal(at[3], position));
  const std::int64_t left = node.integer("left_window_size", -1);
  const std::int64_t right = node.integer("right_window_size", -1);
  if (left >= 0) allow(b.less_equal(position - at[3], b.scalar(left)));
  if (right >= 0) allow(b.less_equal(at[3] - position, b.scalar(right)));
  return bias;
}

/// The keys or values `x`, with each head repeated for the query heads that share it.
Value for_each_query_head(Builder& b, Value query, Value x) {
  const Dim times = floor_div(query.dim(1), x.dim(1));
  b.require(equal(times * x.dim(1), query.dim(1)), "{} query heads cannot share {} heads of keys or values evenly.",
            {query.dim(1), x.dim(1)});
  return b.relabel(repeat_elements(b, x, {1, times, 1, 1}), {x.dim(0), query.dim(1), x.dim(2), x.dim(3)});
}

DType score_type(OnnxNode& node, Value query) {
  const bool is_double = node.dtype("softmax_precision", query.dtype()) == DType::kFloat64;
  return is_double ? DType::kFloat64 : arithmetic_type(query.dtype());
}

std::optional<double> scale_of(OnnxNode& node) {
  return node.has("scale") ? std::optional(node.real("scale")) : std::nullopt;
}

Values lower_attention(Builder& b, OnnxNode& node) {
  const Value query = with_heads(b, node, 0, "q_num_heads");
  const auto with_past = [&](int index, int past) {
    const Value x = with_heads(b, node, index, "kv_num_heads");
    return node.optional_input(past) ? b.concat({node.input(past), x}, 2) : x;
  };
  const Value key = with_past(1, 4);
  const Value value = with_past(2, 5);
  const DType dtype = score_type(node, query);
  const Value scaled = scaled_scores(b, query, key, dtype, scale_of(node));
  const Value capped = soft_capped(b, scaled, node.real("softcap", 0));
  const Value bias = attention_bias(b, node, scaled.shape(), dtype);
  const Value weights = softmax(b, capped + bias, {3});
  // A query that sees no key gives zeros. They are put in last, so that the rest has the form of plain attention.
  const Value is_blind = node.optional_input(3) || node.optional_input(6) || node.integer("left_window_size", -1) >= 0
                             ? b.equal(b.reduce(MapOp::kMax, bias, {3}), b.scalar(dtype, kMasked))
                             : b.scalar(DType::kBool, 0);
  const auto unless_blind = [&](Value x) { return b.select(is_blind, b.scalar(dtype, 0), x); };
  const Value y = unless_blind(weighted_values(b, weights, value));

  const Values stages{scaled, capped, capped + bias, unless_blind(weights)};
  const std::int64_t stage = node.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage > 3) invalid("qk_matmul_output_mode is {}, but must be from 0 to 3.", stage);
  return {like_first_input(b, node, y), key, value, b.cast(stages[stage], query.dtype())};
}

Value lower_flex_attention(Builder& b, OnnxNode& node) {
  const Value query = require_float(node.input(0, 4, 4));
  const DType dtype = score_type(node, query);
  const auto modified = [&](std::string_view name, Value x) {
    if (!node.has(name)) return x;
    const Values results = node.inline_subgraph(name, {b.cast(x, node.dtype("softmax_precision", dtype))});
    if (results.size() != 1) invalid("{} has {} outputs, but needs 1.", name, results.size());
    return fit(b, b.cast(results[0], dtype), x.shape());
  };
  const Value scores = scaled_scores(b, query, node.input(1, 4, 4), dtype, scale_of(node));
  const Value weights = modified("prob_mod", softmax(b, modified("score_mod", scores), {3}));
  return b.cast(weighted_values(b, weights, node.input(2, 4, 4)), query.dtype());
}

Value lower_rotary_embedding(Builder& b, OnnxNode& node) {
  const Value x = with_heads(b, node, 0, "num_heads");
  const std::int64_t named = node.integer("rotary_embedding_dim", 0);
  const Dim width = named == 0 ? x.dim(3) : named;
  const Dim half = floor_div(width, 2);
  b.require(both(equal(half * 2, width), both(less_equal(0, width), less_equal(width, x.dim(3)))),
            "{} elements of a head of {} cannot be rotated in pairs.", {width, x.dim(3)});
  const auto table = [&](int index) {
    const Value positions = node.optional_input(3);
    const Value rows =
        positions ? b.take(node.input(index, 2, 2), 0, node.input(3, 2, 2), /*checked=*/true) : node.input(index, 3, 3);
    const Dim pairs = b.require_equal(rows.dim(2), half, "a cache has {} columns, but needs one for each of {} pairs.");
    return b.relabel(rows, {rows.dim(0), rows.dim(1), pairs});
  };
  const Value cosines = table(1);
  return like_first_input(b, node, rotated(b, x, cosines, table(2), node.flag("interleaved")));
}

Value lower_tensor_scatter(Builder& b, OnnxNode& node) {
  const Value cache = node.input(0, 2);
  const Value update = node.input(1, cache.rank(), cache.rank());
  const int axis = node.axis("axis", cache.rank(), -2);
  if (axis == 0) invalid("the axis is that of the batch, but must be another.");
  const Dim& capacity = cache.dim(axis);
  const Dim& length = update.dim(axis);
  Shape shape = cache.shape();
  shape[axis] = length;
  for (int other = 0; other < cache.rank(); ++other) {
    b.require_equal(update.dim(other), shape[other], "the update has an extent of {} where the cache has {}.");
  }
  b.require(less_equal(length, capacity), "the update has {} places, but the cache only {}.", {length, capacity});
  if (update.dtype() != cache.dtype())
    invalid("the update is {}, but the cache is {}.", name_of(update.dtype()), name_of(cache.dtype()));
  Value first = b.known(DType::kInt64, Shape(cache.rank(), 1), {0});
  if (const Value starts = node.optional_input(2))
    first = along(b, b.cast(require_integer(starts, "write_indices"), DType::kInt64), 0, cache.rank(), cache.dim(0),
                  "write_indices");
  const bool is_circular = node.choice("mode", {"linear", "circular"}) == "circular";
  if (is_circular) first = floor_remainder(b, first, b.scalar(capacity));
  return b.add(prim::CacheUpdate{.axis = axis, .is_circular = is_circular}, {cache, b.relabel(update, shape), first},
               cache.dtype(), cache.shape());
}

}  // namespace

std::int64_t head_count(OnnxNode& node, std::string_view attribute) {
  const std::int64_t heads = node.integer(attribute);
  if (heads < 1 || heads > Builder::kMaxExtent) invalid("{} is {}, but must be positive.", attribute, heads);
  return heads;
}

Value split_heads(Builder& b, Value x, const Dim& heads) {
  return b.move_axis(split_axis(b, x, 2, {heads, floor_div(x.dim(2), heads)}), 2, 1);
}

Value merge_heads(Builder& b, Value x) { return merge_axes(b, b.move_axis(x, 1, 2), 2, 4); }

Value scaled_scores(Builder& b, Value query, Value key, DType dtype, std::optional<double> scale) {
  const Value keys = b.move_axis(for_each_query_head(b, query, b.cast(key, dtype)), 2, 3);
  const DType wide = arithmetic_type(dtype);
  const Value factor = scale ? b.scalar(wide, *scale) : power(b, number(b, query.dim(3), wide), -0.5);
  // Unscaled scores can overflow a half.
  if (is_half(dtype)) return b.matmul(b.cast(query, dtype) * b.cast(factor, dtype), keys);
  return b.matmul(b.cast(query, dtype), keys) * factor;
}

Value soft_capped(Builder& b, Value scores, double cap) {
  return cap > 0 ? unary(b, MapOp::kTanh, scores / cap) * cap : scores;
}

Value weighted_values(Builder& b, Value weights, Value value) {
  return b.matmul(weights, for_each_query_head(b, weights, b.cast(value, weights.dtype())));
}

Value rotated(Builder& b, Value x, Value cosines, Value sines, bool interleaved) {
  x = widened(b, x);
  const Dim half = b.require_equal(cosines.dim(2), sines.dim(2), "there are {} cosines for a position, but {} sines.");
  const Dim width = half * 2;
  b.require(less_equal(width, x.dim(3)), "{} pairs cannot be rotated in a head of {}.", {half, x.dim(3)});
  // An axis over the two members of each pair makes the rotation one map, and so one kernel.
  const int member = interleaved ? 4 : 3;
  const auto for_each_element = [&](Value table) {
    const Value rows = fit(b, b.unsqueeze(b.cast(table, x.dtype()), {1}), joined(extents(x, 0, 3), {half}));
    return b.unsqueeze(rows, {member});
  };
  const Value pairs = split_axis(b, b.slice(x, 3, 0, width), 3, interleaved ? Shape{half, 2} : Shape{2, half});
  const Value partners = reversed(b, pairs, member) * for_each_element(sines);
  const Value is_first = b.equal(b.iota(2, member, 5), b.scalar(0));
  const Value turned = pairs * for_each_element(cosines) + b.select(is_first, -partners, partners);
  return b.relabel(b.concat({merge_axes(b, turned, 3, 5), b.slice(x, 3, width, x.dim(3) - width)}, 3), x.shape());
}

Operators attention_operators() {
  return {
      {"Attention", 23, lower_attention},
      {"ai.onnx.preview.FlexAttention", 1, lower_flex_attention},
      {"RotaryEmbedding", 23, lower_rotary_embedding},
      {"TensorScatter", 24, lower_tensor_scatter, "In linear mode, what falls outside the cache is dropped."},
  };
}

}  // namespace steppe::onnx
