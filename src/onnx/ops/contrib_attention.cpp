// The attention operators of ONNX Runtime's own domain, com.microsoft.
#include <cmath>

#include "onnx/ops/attention.h"
#include "onnx/ops/bits.h"
#include "onnx/ops/quantization.h"
#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

/// Each is [batch, heads, sequence, head size].
struct Heads {
  Value query;
  Value key;
  Value value;
};

void refuse_flag(OnnxNode& node, std::string_view name) {
  if (node.flag(name)) unsupported("{} is set, which is not supported.", name);
}

/// As in the graph that was fused, float16 operands stay float16, so that the attention kernel reads them in place.
DType contrib_product_type(Value x) { return x.dtype() == DType::kFloat16 ? x.dtype() : arithmetic_type(x.dtype()); }

Value contrib_attend(Builder& b, Value scores, Value value) {
  const Value weights = b.cast(softmax(b, scores, {3}), contrib_product_type(value));
  return merge_heads(b, b.cast(weighted_values(b, weights, value), value.dtype()));
}

/// To these operators, a scale of 0 means the usual one.
Value contrib_scores(Builder& b, OnnxNode& node, Value query, Value key) {
  const double scale = node.real("scale", 0);
  b.require_equal(query.dim(0), key.dim(0), "the queries have a batch of {}, but the keys of {}.");
  const std::optional<double> chosen = scale == 0 ? std::nullopt : std::optional(scale);
  return widened(b, scaled_scores(b, query, key, contrib_product_type(query), chosen));
}

/// Which keys a padding mask lets the queries see, for scores of `shape`.
Value unpadded_keys(Builder& b, Value mask, const Shape& shape) {
  require_integer(mask, "the mask");
  if (mask.rank() == 2 || mask.rank() == 3) {
    return fit(b, b.unsqueeze(b.less(like(b, mask, 0), mask), mask.rank() == 2 ? Axes{1, 2} : Axes{1}), shape);
  }
  if (mask.rank() != 1) unsupported("the mask has rank {}, but only ranks 1 to 3 are supported.", mask.rank());
  // The end of each sequence, and then perhaps the start of each.
  const Dim& batch = shape[0];
  b.require(either(equal(mask.dim(0), batch), equal(mask.dim(0), batch * 2)),
            "the mask has {} entries, but needs one or two for each of {} sequences.", {mask.dim(0), batch});
  const auto bounds = [&](const Expr& first) {
    return b.reshape(b.cast(b.slice(mask, 0, first, batch), DType::kInt64), {batch, 1, 1, 1});
  };
  const Value place = b.iota(shape[3], 3, 4);
  const Value is_before_end = b.less(place, bounds(0));
  if (mask.dim(0) == batch) return is_before_end;
  const Value starts =
      b.select(b.known(DType::kBool, {}, {equal(mask.dim(0), batch)}), b.scalar(0), bounds(mask.dim(0) - batch));
  return b.map(MapOp::kAnd, {is_before_end, b.less_equal(starts, place)});
}

struct Attended {
  Value output;  ///< [batch, sequence, heads * head size].
  Value scores;  ///< As they enter the softmax.
};

/// What Attention and MultiHeadAttention share. The first `past` keys come before the first query.
Attended attend_with_padding(Builder& b, OnnxNode& node, const Heads& heads, const Dim& past, Value mask, Value bias) {
  Value scores = contrib_scores(b, node, heads.query, heads.key);
  const Shape shape = scores.shape();
  const double filter = node.real("mask_filter_value", -10000);
  if (bias) scores = scores + fit(b, b.cast(require_float(bias), scores.dtype()), shape);
  if (mask) scores = scores + b.select(unpadded_keys(b, mask, shape), like(b, scores, 0), like(b, scores, filter));
  if (node.flag("unidirectional")) {
    const Values at = coordinates(b, shape);
    // As in ONNX Runtime, a lone query sees every key.
    const Value reach = at[2] + b.scalar(select(equal(shape[2], 1), shape[3], past));
    scores = scores + b.select(b.less_equal(at[3], reach), like(b, scores, 0), like(b, scores, -kInfinity));
  }
  return {contrib_attend(b, scores, heads.value), b.cast(scores, heads.query.dtype())};
}

/// The rest of Attention and QAttention, from the three projections side by side. `past` holds keys, then values.
Values attend_to_projections(Builder& b, OnnxNode& node, Value projected, Value mask, Value past, Value bias) {
  refuse_flag(node, "do_rotary");
  refuse_flag(node, "past_present_share_buffer");
  node.ignore("rotary_embedding_dim");
  const Integers given = node.integers("qkv_hidden_sizes", Integers());
  Shape widths(3, floor_div(projected.dim(2), 3));
  if (!given.empty()) widths = host_shape(b, b.list({given.begin(), given.end()}), "qkv_hidden_sizes");
  require_length(widths.size(), 3, "qkv_hidden_sizes");
  for (const Dim& width : widths) {
    b.require(less_equal(width, projected.dim(2)), "a projection of {} exceeds the weight's {} columns.",
              {width, projected.dim(2)});
  }
  b.require_equal(widths[0] + widths[1] + widths[2], projected.dim(2),
                  "the queries, keys and values take {} columns, but the weight has {}.");
  const auto part = [&](const Dim& first, const Dim& width) {
    return split_heads(b, b.slice(projected, 2, first, width), head_count(node, "num_heads"));
  };
  Heads heads{part(0, widths[0]), part(widths[0], widths[1]), part(widths[0] + widths[1], widths[2])};
  if (past) {
    if (past.rank() != 5) invalid("the past has rank {}, but needs rank 5.", past.rank());
    b.require_equal(past.dim(0), 2, "the past has {} parts, but needs {}: keys and values.");
    heads.key = b.concat({b.squeeze(b.slice(past, 0, 0, 1), {0}), heads.key}, 2);
    heads.value = b.concat({b.squeeze(b.slice(past, 0, 1, 1), {0}), heads.value}, 2);
  }
  const Value y = attend_with_padding(b, node, heads, past ? past.dim(3) : 0, mask, bias).output;
  return {y, node.wants(1) ? b.concat({b.unsqueeze(heads.key, {0}), b.unsqueeze(heads.value, {0})}, 0) : Value()};
}

Values lower_contrib_attention(Builder& b, OnnxNode& node) {
  const Value product = b.matmul(require_float(node.input(0, 3, 3)), node.input(1, 2, 2));
  return attend_to_projections(b, node, with_bias(b, product, node.optional_input(2)), node.optional_input(3),
                               node.optional_input(4), node.optional_input(5));
}

Values lower_quantized_attention(Builder& b, OnnxNode& node) {
  const Values operands{node.input(0, 3, 3), node.input(1, 2, 2), node.optional_input(6), node.optional_input(7)};
  const Value sums = node.call(b, "MatMulInteger", operands)[0];
  const Value scale = as_scalar(b, node.input(3), "input_scale") * fit(b, node.input(4), sums.shape());
  const Value product = b.cast(dequantized(b, sums, scale, {}), node.input(2).dtype());
  return attend_to_projections(b, node, with_bias(b, product, node.input(2)), node.optional_input(5),
                               node.optional_input(8), {});
}

/// The three come apart, packed together, or with the keys and values packed or already split into heads.
Heads multi_head_operands(Builder& b, OnnxNode& node) {
  const std::int64_t count = head_count(node, "num_heads");
  const auto unpacked = [&](Value x, int parts, int which) {
    b.require(both(equal(x.dim(2), count), equal(x.dim(3), parts)),
              "a packed input has {} heads of {} parts, but needs {} of {}.", {x.dim(2), x.dim(3), count, parts});
    return merge_axes(b, b.slice(x, 3, which, 1), 2, 5);
  };
  const Value query = require_float(node.input(0, 3, 5));
  Values parts;
  if (query.rank() == 5) {
    parts = {unpacked(query, 3, 0), unpacked(query, 3, 1), unpacked(query, 3, 2)};
  } else if (const Value key = node.input(1, 3, 5); key.rank() == 5) {
    parts = {node.input(0, 3, 3), unpacked(key, 2, 0), unpacked(key, 2, 1)};
  } else {
    parts = {node.input(0, 3, 3), key, node.input(2, key.rank(), key.rank())};
  }
  const Value bias = node.optional_input(3) ? node.input(3, 1, 1) : Value();
  Shape starts{0};
  for (const Value part : parts)
    starts.push_back(starts.back() + (part.rank() == 3 ? part.dim(2) : part.dim(3) * count));
  if (bias) b.require_equal(bias.dim(0), starts.back(), "the bias has {} elements, but needs {}.");
  for (int i = 0; i < 3; ++i) {
    Value& part = parts[i];
    // Keys and values that are split into heads come from a cache, and have their bias already.
    if (part.rank() == 4) continue;
    part = split_heads(b, bias ? part + b.slice(bias, 0, starts[i], part.dim(2)) : part, count);
  }
  return {parts[0], parts[1], parts[2]};
}

Values lower_multi_head_attention(Builder& b, OnnxNode& node) {
  if (node.optional_input(8) || node.optional_input(9)) {
    unsupported("past_sequence_length and cache_indirection are not supported.");
  }
  Heads heads = multi_head_operands(b, node);
  Dim past = 0;
  if (node.optional_input(6)) {
    past = node.input(6, 4, 4).dim(2);
    heads.key = b.concat({node.input(6), heads.key}, 2);
    heads.value = b.concat({node.input(7, 4, 4), heads.value}, 2);
  }
  const Attended attended = attend_with_padding(b, node, heads, past, node.optional_input(4), node.optional_input(5));
  return {attended.output, heads.key, heads.value, attended.scores};
}

Heads grouped_operands(Builder& b, OnnxNode& node) {
  const std::int64_t queries = head_count(node, "num_heads");
  const std::int64_t keys = head_count(node, "kv_num_heads");
  const Value first = require_float(node.input(0, 3, 3));
  Heads heads;
  if (node.optional_input(1)) {
    const auto split = [&](int index) {
      const Value x = node.input(index, 3, 3);
      b.require(both(equal(x.dim(0), first.dim(0)), equal(x.dim(1), first.dim(1))),
                "input {} has {} sequences of {}, but the query has {} of {}.",
                {index, x.dim(0), x.dim(1), first.dim(0), first.dim(1)});
      return split_heads(b, b.relabel(x, {first.dim(0), first.dim(1), x.dim(2)}), keys);
    };
    heads = {split_heads(b, first, queries), split(1), split(2)};
  } else {
    const Value all = split_heads(b, first, queries + 2 * keys);
    heads = {b.slice(all, 1, 0, queries), b.slice(all, 1, queries, keys), b.slice(all, 1, queries + keys, keys)};
  }
  const double epsilon = node.real("qk_norm_epsilon", 1e-6);
  const auto normalize = [&](Value& x, int weight, std::string_view own_epsilon) {
    const auto chosen = static_cast<float>(node.real(own_epsilon, epsilon));
    if (!node.optional_input(weight)) return;
    x = b.cast(node.call(b, "RMSNormalization", {x, node.input(weight)}, {{"epsilon", chosen}})[0], x.dtype());
  };
  normalize(heads.query, 14, "q_norm_epsilon");
  normalize(heads.key, 15, "k_norm_epsilon");
  return heads;
}

/// A cache of `total` places or more: for each sequence its first `kept` [batch, 1, 1, 1] of `past`, `fresh`, and
/// zeros.
Value appended_to_cache(Builder& b, Value past, Value fresh, Value kept, const Dim& total) {
  if (!past) return b.pad(fresh, Shape(4), {0, 0, max(total - fresh.dim(2), 0), 0}, like(b, fresh, 0));
  if (past.dtype() != fresh.dtype()) unsupported("a cache of {} is not supported.", name_of(past.dtype()));
  for (const int axis : {0, 1, 3}) {
    b.require(equal(past.dim(axis), fresh.dim(axis)), "the cache has extent {} on axis {}, but needs {}.",
              {past.dim(axis), axis, fresh.dim(axis)});
  }
  const Dim batch = b.require_equal(fresh.dim(0), kept.dim(0), "there are {} sequences, but {} lengths.");
  const auto with_places = [&](const Dim& places) { return Shape{batch, fresh.dim(1), places, fresh.dim(3)}; };
  const Values inputs{b.relabel(past, with_places(past.dim(2))), b.relabel(fresh, with_places(fresh.dim(2))),
                      b.cast(kept, DType::kInt64)};
  return b.add(prim::CacheUpdate{.axis = 2, .cleared_end = total}, inputs, past.dtype(),
               with_places(max(past.dim(2), total)));
}

/// Null, or for each head a score that takes part in the softmax, but has no value.
Value attention_sinks(Builder& b, OnnxNode& node, Value query) {
  const bool is_smooth = node.integer("smooth_softmax", 0) == 1;
  const Value sinks = node.optional_input(11);
  if (sinks) return widened(b, along(b, b.cast(sinks, query.dtype()), 1, 4, query.dim(1), "head_sink"));
  return is_smooth ? widened(b, like(b, query, 0)) : Value();
}

void refuse_unusual_caches(OnnxNode& node) {
  refuse_flag(node, "sliding_window_cache");
  refuse_flag(node, "qk_output");
  for (const std::string_view name : {"k_quant_type", "v_quant_type"}) node.choice(name, {"NONE"});
  node.ignore("kv_cache_bit_width");
  if (node.optional_input(12) || node.optional_input(13)) unsupported("a quantised cache is not supported.");
  if (node.optional_input(16)) unsupported("query_seqlens is not supported.");
}

Values lower_group_query_attention(Builder& b, OnnxNode& node) {
  refuse_unusual_caches(node);
  Heads heads = grouped_operands(b, node);
  const DType dtype = heads.query.dtype();
  const Dim batch = heads.query.dim(0);
  const Dim length = heads.query.dim(2);
  const Value past_key = node.optional_input(3) ? node.input(3, 4, 4) : Value();
  const Value past_value = past_key ? node.input(4, 4, 4) : Value();
  const Dim room =
      past_key ? b.require_equal(past_key.dim(2), past_value.dim(2), "there are {} past keys, but {} values.") : 0;
  const Dim total = host_shape(b, as_scalar(b, node.input(6), "total_sequence_length"), "total_sequence_length")[0];
  b.require(both(less(0, length), both(less_equal(length, total), less_equal(total, room + length))),
            "total_sequence_length is {}, but there are {} new tokens and a cache of {}.", {total, length, room});

  // A first prompt may be padded on the right. In any later step, each sequence ends with all the new tokens.
  const Value lasts = along(b, require_integer(node.input(5), "seqlens_k"), 0, 4, batch, "seqlens_k");
  const Value ends = checked_counts(b, lasts, total - 1) + 1;
  const Value kept = b.max(ends - b.scalar(length), b.scalar(0));
  const Value position = kept + b.iota(length, 2, 4);
  const bool interleaved = node.flag("rotary_interleaved");
  for (const int unless_rotary : {7, 8, 9}) node.optional_input(unless_rotary);
  if (node.flag("do_rotary")) {
    Value ids = b.squeeze(position, {1, 3});
    if (node.optional_input(9)) {
      // A first prompt counts on from the first of the positions, and ignores the rest.
      const Value given = fit(b, b.cast(node.input(9, 2, 2), DType::kInt64), ids.shape());
      const Value first = b.slice(b.slice(given, 0, 0, min(batch, 1)), 1, 0, 1);
      ids = b.select(b.known(DType::kBool, {}, {equal(length, total)}), first + ids, given);
    }
    const Value cosines = b.take(node.input(7, 2, 2), 0, ids, /*checked=*/true);
    const Value sines = b.take(node.input(8, 2, 2), 0, ids, /*checked=*/true);
    for (Value* x : {&heads.query, &heads.key}) *x = b.cast(rotated(b, *x, cosines, sines, interleaved), dtype);
  }
  const Value present_key = appended_to_cache(b, past_key, heads.key, kept, total);
  const Value present_value = appended_to_cache(b, past_value, heads.value, kept, total);

  // A sink is one more key, whose value is zero.
  const Value sinks = attention_sinks(b, node, heads.query);
  const auto used = [&](Value x, int axis) {
    Shape after(4);
    after[axis] = sinks ? 1 : 0;
    return b.pad(b.slice(x, axis, 0, total), Shape(4), after, like(b, x, 0));
  };
  Value scores = soft_capped(b, contrib_scores(b, node, heads.query, used(present_key, 2)), node.real("softcap", 0));
  if (node.optional_input(10)) {
    const Value bias = node.input(10, 4, 4);
    b.require(less_equal(total, bias.dim(3)), "the bias covers {} keys, but there are {}.", {bias.dim(3), total});
    scores = scores + fit(b, b.cast(used(bias, 3), scores.dtype()), scores.shape());
  }
  const Value place = b.iota(scores.dim(3), 3, 4);
  const Value newest = node.flag("causal", true) ? b.min(position, ends - 1) : ends - 1;
  Value is_seen = b.less_equal(place, newest);
  if (const std::int64_t window = node.integer("local_window_size", -1); window > 0) {
    if (!node.flag("causal", true)) unsupported("local_window_size is supported only if the attention is causal.");
    is_seen = b.map(MapOp::kAnd, {is_seen, b.less(newest - place, b.scalar(window))});
  }
  scores = b.select(is_seen, scores, like(b, scores, -kInfinity));
  if (sinks) scores = b.select(b.less(place, b.scalar(total)), scores, sinks);
  return {contrib_attend(b, scores, used(present_value, 2)), present_key, present_value};
}

Value lower_contrib_rotary_embedding(Builder& b, OnnxNode& node) {
  refuse_flag(node, "is_packed_batching");
  node.ignore("scale");  // ONNX Runtime reads it, and does not use it.
  const Value input = require_float(node.input(0, 3, 4));
  const Value cosines = node.input(2, 2, 2);
  const Dim width = cosines.dim(1) * 2;
  const std::int64_t named = node.integer("rotary_embedding_dim", 0);
  const std::int64_t heads = node.integer("num_heads", 0);
  const Value x = input.rank() == 4 ? input
                  : heads != 0      ? split_heads(b, input, head_count(node, "num_heads"))
                                    : split_heads(b, input, floor_div(input.dim(2), width));
  const Dim pairs = named == 0 ? cosines.dim(1) : floor_div(named, 2);
  b.require(both(less_equal(0, pairs), less_equal(pairs, cosines.dim(1))),
            "rotary_embedding_dim is {}, but the cache serves {} elements.", {named, width});
  Value ids = b.cast(require_integer(node.input(1, 0, 2), "the positions"), DType::kInt64);
  // A single number is the first position.
  if (ids.rank() < 2) ids = as_scalar(b, ids, "a first position") + b.iota(x.dim(2), 1, 2);
  const auto table = [&](int index) {
    b.require_equal(node.input(index, 2, 2).dim(1), cosines.dim(1), "the sines have {} columns, but the cosines {}.");
    return b.take(b.slice(node.input(index), 1, 0, pairs), 0, ids, /*checked=*/true);
  };
  const Value first = table(2);
  const Value y = b.cast(rotated(b, x, first, table(3), node.flag("interleaved")), input.dtype());
  return input.rank() == 4 ? y : b.relabel(merge_heads(b, y), input.shape());
}

/// T5's bias. Near distances have a bucket each, and the buckets of the others widen geometrically.
Value lower_relative_position_bias(Builder& b, OnnxNode& node) {
  const Value table = require_float(node.input(0, 2, 2));
  const auto extent = [&](int index) {
    return host_shape(b, as_scalar(b, node.input(index), "a length"), "the lengths")[0];
  };
  const Dim queries = extent(1);
  const Values at = coordinates(b, {queries, extent(2)});
  const bool is_bidirectional = node.flag("is_bidirectional");
  const std::int64_t buckets = b.pin(table.dim(0), "the number of buckets") / (is_bidirectional ? 2 : 1);
  const std::int64_t exact = buckets / 2;
  const std::int64_t farthest = node.integer("max_distance");
  if (exact < 1 || farthest <= exact) invalid("{} buckets cannot cover a max_distance of {}.", buckets, farthest);
  const Value ahead = at[1] - at[0];
  const Value distance = is_bidirectional ? unary(b, MapOp::kAbs, ahead) : b.max(-ahead, b.scalar(0));
  // Counting the thresholds that a distance has passed is exact, where a logarithm's rounding would move an edge.
  Value bucket = b.min(distance, b.scalar(exact));
  std::vector<std::int64_t> thresholds;
  const double ratio = static_cast<double>(farthest) / static_cast<double>(exact);
  for (std::int64_t step = 1; step < buckets - exact; ++step) {
    const double edge = exact * std::pow(ratio, static_cast<double>(step) / static_cast<double>(buckets - exact));
    thresholds.push_back(static_cast<std::int64_t>(std::ceil(edge - 1e-9)));
  }
  const Value passed = b.less_equal(vector_constant(b, DType::kInt64, thresholds), b.unsqueeze(distance, {2}));
  bucket = bucket + b.squeeze(sum(b, b.cast(passed, DType::kInt64), {2}), {2});
  if (is_bidirectional) bucket = b.select(b.less(b.scalar(0), ahead), bucket + b.scalar(buckets), bucket);
  return b.unsqueeze(b.take(b.move_axis(table, 0, 1), 1, bucket, /*checked=*/false), {0});
}

}  // namespace

Operators contrib_attention_operators() {
  constexpr std::string_view kPlain = "Not do_rotary, past_present_share_buffer or a mask of rank 4.";
  return {
      {"com.microsoft.Attention", 1, lower_contrib_attention, kPlain},
      {"com.microsoft.GroupQueryAttention", 1, lower_group_query_attention,
       "Not a quantised or sliding cache, query_seqlens or qk_output."},
      {"com.microsoft.MultiHeadAttention", 1, lower_multi_head_attention,
       "Not past_sequence_length or cache_indirection."},
      {"com.microsoft.QAttention", 1, lower_quantized_attention, kPlain},
      {"com.microsoft.RelativePositionBias", 1, lower_relative_position_bias},
      {"com.microsoft.RotaryEmbedding", 1, lower_contrib_rotary_embedding, "Not is_packed_batching."},
  };
}

}  // namespace steppe::onnx
