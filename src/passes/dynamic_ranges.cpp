#include "passes/dynamic_ranges.h"

#include <algorithm>

#include "passes/codings.h"

namespace steppe {
namespace {

/// The reduction, if `value` applies `op` to zero and to a whole tensor's reduction by `op`.
Value clipped_extreme(Value value, MapOp op) {
  if (!value->is_map(op) || value.rank() != 0 || value.dtype() != DType::kFloat32 ||
      uniform_number(value->inputs[1]) != 0)
    return {};
  const Value reduce = base_of(value->inputs[0]);
  return reduce->is<prim::Reduce>() && reduce->as<prim::Reduce>()->op == op && reduce.size() == 1 ? reduce : Value();
}

/// Whether only maps of the range's ends and of constants make it.
bool follows_from(Value value, const DynamicRange& range, int steps = 4) {
  const auto follows = [&](Value input) { return follows_from(input, range, steps - 1); };
  return value == range.low || value == range.high || value->is_constant ||
         (steps > 0 && value->is<prim::Map>() && !value->is_map(MapOp::kCast) &&
          std::ranges::all_of(value->inputs, follows));
}

/// The maps that make `value` from the range, applied to other ends.
Value with_ends(Rewriter& r, Value value, const DynamicRange& range, Value low, Value high) {
  if (value == range.low || value == range.high) return value == range.low ? low : high;
  if (value->is_constant) return r.copy_constant(value);
  Values operands;
  for (const Value input : value->inputs) operands.push_back(with_ends(r, input, range, low, high));
  return r.builder().map(value->as<prim::Map>()->op, operands);
}

Value zero_point_beside(const Rewriter& r, Value scale) {
  constexpr int kSteps = 3;
  for (Value next : r.users(scale)) {
    for (int step = 0; step < kSteps && next && next.rank() == 0; ++step, next = r.only_user(next)) {
      if (const auto range = as_dynamic_range(next); range && range->scale == scale) return next;
    }
  }
  return {};
}

}  // namespace

Value clipped_minimum(Value value) { return clipped_extreme(value, MapOp::kMin); }

std::optional<DynamicRange> as_dynamic_range(Value zero_point) {
  const auto parts = zero_point->is_map(MapOp::kToUint8) ? as_quantization(zero_point) : std::nullopt;
  if (!parts || zero_point.rank() != 0 || parts->zero_point || !parts->scale || !parts->x->is_map(MapOp::kNeg) ||
      !parts->scale->is_map(MapOp::kSelect))
    return std::nullopt;
  const Value low = parts->x->inputs[0];
  const Value is_empty = Selection(*parts->scale).condition;
  if (!is_empty->is_map(MapOp::kEqual)) return std::nullopt;
  const Value least = clipped_minimum(low);
  const Value greatest = clipped_extreme(is_empty->inputs[1], MapOp::kMax);
  if (!least || !greatest || least->inputs[0] != greatest->inputs[0]) return std::nullopt;
  const DynamicRange range{least->inputs[0], low, is_empty->inputs[1], parts->scale};
  return follows_from(range.scale, range) ? std::optional(range) : std::nullopt;
}

std::vector<bool> find_never_negative(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  // The same, but for the padding of a max pool, which no window is full of.
  std::vector<bool> is_pooled(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const auto holds = [&](Value input) { return static_cast<bool>(found[input->id]); };
    const auto* reduce = node.as<prim::Reduce>();
    if (node.is<prim::Known>()) {
      found[node.id] = is_float(node.dtype) && uniform_number(Value(&node)).value_or(-1) >= 0;
    } else if (node.is_map(MapOp::kMax)) {
      found[node.id] = std::ranges::any_of(node.inputs, holds);
    } else if (reduce != nullptr && reduce->op == MapOp::kMax && reduce->windowed) {
      found[node.id] = is_pooled[node.inputs[0]->id];
    } else if (node.is<prim::Gather>()) {
      found[node.id] = holds(node.inputs[0]);
    } else if (node.is<prim::View, prim::Reshape, prim::Pad, prim::Concat, prim::Reduce>() ||
               node.is_map(MapOp::kMin) || node.is_map(MapOp::kAdd) || node.is_map(MapOp::kMul) ||
               node.is_map(MapOp::kDiv)) {
      found[node.id] = std::ranges::all_of(node.inputs, holds);
    }
    const bool pads_lowest =
        node.is<prim::Pad>() && uniform_constant(node.inputs[prim::Pad::kFill]) == lowest(node.dtype);
    is_pooled[node.id] = found[node.id] || ((pads_lowest || node.is<prim::View>()) && is_pooled[node.inputs[0]->id]);
  }
  return found;
}

std::unique_ptr<Graph> fuse_ranges(const Graph& graph, const Target& target) {
  // L2 takes one atomic at a time on each of its slices, so the slots lie this far apart.
  constexpr std::int64_t kColumnUnit = 288;
  const std::vector<bool> is_in_loop = find_loop_bodies(graph);
  const auto tensor_of = [&](Value end) {
    const Value reduce = clipped_extreme(end, end->is_map(MapOp::kMin) ? MapOp::kMin : MapOp::kMax);
    if (!reduce || reduce->is_constant || is_in_loop[end->id]) return Value();
    Value made = reduce->inputs[0];
    while (keeps_values(made)) made = made->inputs[0];
    const bool has_kernel = is_anchor(made) || made->is<prim::Map, prim::Reduce, prim::Gather>();
    return has_kernel && made->scope == end->scope ? reduce->inputs[0] : Value();
  };
  const std::int64_t ends =
      std::ranges::count_if(graph.nodes, [&](const Node& node) { return !!tensor_of(Value(&node)); });
  Rewriter r(graph, target);
  Builder& b = r.builder();
  std::int64_t column = 0;
  return r.apply([&](Value end) {
    const Value x = tensor_of(end);
    if (!x) return x;
    constexpr int kSlots = prim::Peak::kSlots;
    const bool negates = end->is_map(MapOp::kMin);
    const Value zeros = b.known(end.dtype(), {2, kSlots, round_up(Expr(ends), kColumnUnit)}, {0});
    const Value terms = b.add(prim::Peak{negates, column++}, {r[x], zeros}, end.dtype(), {kSlots});
    Value peak = b.slice(terms, 0, 0, 1);
    for (int slot = 1; slot < kSlots; ++slot) peak = b.max(peak, b.slice(terms, 0, slot, 1));
    return b.reshape(negates ? -peak : peak, {});
  });
}

Value reduce_range_in_chunks(Rewriter& r, Value scale, std::int64_t chunk) {
  const Value zero_point = scale->is_map(MapOp::kSelect) && scale.rank() == 0 ? zero_point_beside(r, scale) : Value();
  const auto range = zero_point ? as_dynamic_range(zero_point) : std::nullopt;
  if (!range || zero_point->scope != scale->scope) return {};
  Builder& b = r.builder();
  const Value x = r[range->x];
  const Dim chunks = ceil_div(x.size(), chunk);
  const Value zero = b.scalar(x.dtype(), 0);
  const Value padded = plain_pad(plain_reshape(x, {x.size()}), {0}, {chunks * chunk - x.size()}, zero);
  // Neighbouring blocks take a chunk and its negative, so it comes from memory once.
  const Value signs = b.known(x.dtype(), {1, 2, 1}, {to_bits(1, x.dtype()), to_bits(-1, x.dtype())});
  const Value peaks = b.reduce(MapOp::kMax, plain_reshape(padded, {chunks, 1, chunk}) * signs, {2});

  // A kernel has one result, so both of its rows find the whole range: one for the scale, one for the zero point.
  const auto in_both_rows = [&](int end) {
    return b.add(prim::View{{{}, {0, 1}}, {0, end, 0}}, {peaks}, x.dtype(), {2, chunks});
  };
  const Value high = b.max(b.reduce(MapOp::kMax, in_both_rows(0), {1}), zero);
  // Reading `high` changes no value, but makes the second reduction follow the first in one kernel.
  const Value low = b.min(b.reduce(MapOp::kMin, b.min(-in_both_rows(1), high), {1}), zero);
  const Value both = b.select(b.equal(b.iota(2, 0, 2), b.scalar(0)), with_ends(r, scale, *range, low, high),
                              b.cast(with_ends(r, zero_point, *range, low, high), x.dtype()));
  r.replace(zero_point, b.cast(b.reshape(b.slice(both, 0, 1, 1), {}), DType::kUint8));
  return b.reshape(b.slice(both, 0, 0, 1), {});
}

}  // namespace steppe
