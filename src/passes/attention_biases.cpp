// Biases that differ from head to head, as T5's, Swin's and DeBERTa's do. A kernel reads one for every score.
#include "passes/attention_biases.h"

#include <algorithm>
#include <optional>
#include <span>

#include "ir/stored_order.h"

namespace steppe {
namespace {

constexpr int kMaxSearchDepth = 8;

/// Whether some tensor that it is made from has as many elements. A formula of the positions does not, and storing it
/// would take memory that is quadratic in the length.
bool reads_table(Value x, int depth = kMaxSearchDepth) {
  if (depth == 0 || x->is<prim::Iota, prim::Known>()) return false;
  if (!x->is<prim::Map, prim::View, prim::Reshape>()) return true;
  const auto* view = x->as<prim::View>();
  for (int axis = 0; view != nullptr && axis < x.rank(); ++axis) {
    if (view->axes[axis].source < 0 && x.dim(axis) != 1) return false;
  }
  return std::ranges::any_of(x->inputs, [&](Value input) {
    return (!x->is<prim::Map>() || input.shape() == x.shape()) && reads_table(input, depth - 1);
  });
}

/// `x` is added to scores of this shape.
bool is_bias(Value x, const Shape& shape) {
  return x.rank() >= 3 && x.dim(-3).known_factor() > 1 && x.dim(-2) != 1 &&
         std::equal(shape.end() - 2, shape.end(), x.shape().end() - 2) && reads_table(x);
}

/// Whether a few maps lead from it to a maximum, as to a softmax's.
bool feeds_softmax(const Rewriter& r, Value x) {
  for (int step = 0; step < kMaxSearchDepth && r.only_user(x) && r.only_user(x)->is<prim::Map, prim::Reshape>(); ++step)
    x = r.only_user(x);
  return std::ranges::any_of(
      r.users(x), [](Value user) { return user->is<prim::Reduce>() && user->as<prim::Reduce>()->op == MapOp::kMax; });
}

/// Whether adding it to any score gives the constant again.
bool absorbs_scores(Value x) {
  const auto constant = uniform_constant(x);
  return constant && as_double(*constant) <= (is_half(x.dtype()) ? -6e4 : -1e9);
}

/// scores + (bias + mask) is (scores + bias) + mask, and scores + Where(c, bias, least) is Where(c, scores + bias,
/// least).
Value add_bias_first(Rewriter& r, Value scores, Value addend) {
  Builder& b = r.builder();
  const Axes order = permutation_of(addend).value_or(axis_range(0, addend.rank()));
  const Value joint = permutation_of(addend) ? addend->inputs[0] : addend;
  if (!joint->is_map(MapOp::kAdd) && !joint->is_map(MapOp::kSelect)) return {};
  Values operands;
  for (const Value input : joint->inputs) operands.push_back(b.transpose(r[input], order));
  const auto sides = std::span(operands).last(2);
  if (is_bias(sides[0], scores.shape()) == is_bias(sides[1], scores.shape())) return {};
  const int side = is_bias(sides[0], scores.shape()) ? 0 : 1;
  if (joint->is_map(MapOp::kSelect) && !absorbs_scores(sides[1 - side])) return {};
  sides[side] = b.add(prim::Map{MapOp::kAdd}, {r[scores], sides[side]}, scores.dtype(), scores.shape());
  return b.add(joint->primitive, std::move(operands), scores.dtype(), scores.shape());
}

}  // namespace

std::unique_ptr<Graph> separate_biases(const Graph& graph, const Target& target) {
  Rewriter rewriter(graph, target);
  return rewriter.apply([&](Value value) {
    for (int place = 0; value->is_map(MapOp::kAdd) && place < 2; ++place) {
      const Value scores = value->inputs[place];
      if (scores.shape() == value.shape() && are_scores(scores) && feeds_softmax(rewriter, value))
        return add_bias_first(rewriter, scores, value->inputs[1 - place]);
    }
    return Value();
  });
}

void mark_bias(Rewriter& rewriter, std::vector<ScoreStep>& steps, const Shape& shape) {
  for (ScoreStep& step : steps) {
    if (step.map->is_map(MapOp::kCast) && is_float(step.map.dtype())) continue;
    if (!step.map->is_map(MapOp::kAdd) || step.map->inputs[0] == step.map->inputs[1]) return;
    step.is_bias = is_bias(step.operand(rewriter, step.map->inputs[1 - step.place]), shape);
    if (step.is_bias) return;
  }
}

Value bias_operand(Rewriter& rewriter, const ScoreStep& step, const Shape& batch) {
  constexpr int kGroup = prim::Attention::kBiasGroup;
  Builder& b = rewriter.builder();
  const Value addend = step.map->inputs[1 - step.place];
  const ScopedSources credit(rewriter, origin_of(rewriter, addend));
  const Value bias = step.operand(rewriter, addend);
  const Value padded = pad_rows_to_multiple(bias, kGroup);
  const Value groups = plain_reshape(padded, {floor_div(padded.size(), kGroup), 4, 4, 2});
  const Value reordered = plain_reshape(b.transpose(groups, {0, 2, 1, 3}), padded.shape());
  const Value stored = b.add(prim::Stored{}, {reordered}, bias.dtype(), padded.shape());

  const ScopedSources only_indexes(rewriter, {});
  Shape whole = step.shape();
  whole.back() = padded.dim(-1);
  Shape stacked = batch;
  stacked.insert(stacked.end(), whole.end() - 2, whole.end());
  return b.reshape(b.expand(stored, whole), stacked);
}

}  // namespace steppe
