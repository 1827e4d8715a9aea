#include "passes/attention_masks.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <unordered_set>

namespace steppe {
namespace {

constexpr std::int64_t kBlock = prim::Attention::kBlockSize;
/// A key is hidden if its mask is this far below the row's greatest, as the least float16 is below 0. Scores that could
/// make up for that would overflow a half. The gap is relative, so a row that is masked throughout hides nothing.
constexpr double kHidingGap = 60000;
constexpr double kMostBias = 1000;

bool hides(Value x) {
  const auto constant = uniform_constant(x);
  return constant && as_double(*constant) <= -kHidingGap;
}

/// Whether it leaves every score that matters as it is.
bool is_neutral(const ScoreStep& step) {
  if (step.map->is_map(MapOp::kCast)) return is_float(step.map.dtype()) && is_float(step.scores().dtype());
  return step.map->is_map(MapOp::kMax) && hides(step.map->inputs[1 - step.place]);
}

/// The input that a step adds to the scores, or that chooses between them and a constant that hides.
Value mask_of(const ScoreStep& step) {
  const Value map = step.map;
  if (map->is_map(MapOp::kAdd) && map->inputs[0] != map->inputs[1]) return map->inputs[1 - step.place];
  if (!map->is_map(MapOp::kSelect)) return {};
  const auto [condition, if_true, if_false] = Selection(*map);
  return hides(if_true == step.scores() ? if_false : if_true) ? condition : Value();
}

/// What the step adds, as float32.
Value addend_of(Rewriter& r, const ScoreStep& step) {
  Builder& b = r.builder();
  if (step.map->is_map(MapOp::kAdd)) return b.cast(step.operand(r, mask_of(step)), DType::kFloat32);
  const auto [condition, if_true, if_false] = Selection(*step.map);
  const auto side = [&](Value x) {
    return b.scalar(DType::kFloat32, x == step.scores() ? 0 : as_double(uniform_constant(x).value()));
  };
  return b.select(step.operand(r, condition), side(if_true), side(if_false));
}

/// Whether reading it twice more is cheap beside the attentions that it serves.
bool is_shared(const Rewriter& r, Value mask, const Shape& shape) {
  return mask.size() != product(shape) || mask->is_constant || mask->is<prim::Input>() || r.users(mask).size() > 1;
}

/// Whether it hides nothing: its elements are picked from weights, or mixed from them at load, and none of those is
/// large.
bool is_bounded(Value bias) {
  const auto is_small = [](Bits element) { return std::abs(as_double(element)) < kMostBias; };
  std::unordered_set<Value> seen;
  for (Values left{bias}; !left.empty();) {
    const Value x = left.back();
    left.pop_back();
    if (!is_float(x.dtype()) || !seen.insert(x).second) continue;
    const bool picks = x->is<prim::View, prim::Reshape, prim::Gather>() || x->is_map(MapOp::kCast);
    if (!picks && (!x->is_constant || x->is_map(MapOp::kLog))) return false;
    const auto* constant = x->as<prim::Constant>();
    for (std::int64_t i = 0; constant != nullptr && i < constant->tensor.size(); ++i) {
      if (!is_small(read_element(constant->tensor.data(), x.dtype(), i))) return false;
    }
    if (!std::ranges::all_of(x->elements, [&](const Expr& own) { return own.is_constant() && is_small(own.offset()); }))
      return false;
    left.insert(left.end(), x->inputs.begin(), x->inputs.end());
  }
  return true;
}

Value states_of(Builder& b, Value mask) {
  const int rank = mask.rank();
  const auto integer = [&](std::int64_t value) { return b.scalar(DType::kInt32, static_cast<double>(value)); };
  // One sum counts a block's visible entries in its low bits, and its masked ones above those.
  constexpr std::int64_t kMasked = 2 * kBlock * kBlock;
  const Value least_visible = b.reduce(MapOp::kMax, mask, {rank - 1}) - b.scalar(DType::kFloat32, kHidingGap);
  // Unless it is stored, its kernel goes on to store a mark for every entry, which suits only a mask of one row.
  const Value is_hidden = b.less(mask, mask.dim(-2) == 1 ? least_visible : b.stored(least_visible));
  const Value is_clear = b.equal(mask, b.scalar(DType::kFloat32, 0));
  const Value marks = b.select(is_hidden, integer(0), integer(1)) + b.select(is_clear, integer(0), integer(kMasked));

  const Dim height = mask.dim(-2) == 1 ? 1 : kBlock;
  const Dim down = ceil_div(mask.dim(-2), height);
  const Dim across = ceil_div(mask.dim(-1), kBlock);
  Shape after(rank, 0);
  after[rank - 2] = down * height - mask.dim(-2);
  after[rank - 1] = across * kBlock - mask.dim(-1);
  Shape blocks(mask.shape().begin(), mask.shape().end() - 2);
  Shape tiled = blocks;
  tiled.insert(tiled.end(), {down, height, across, kBlock});
  blocks.insert(blocks.end(), {down, across});
  const Value padded = b.reshape(b.pad(marks, Shape(rank, 0), after, integer(0)), tiled);
  const Value counts = b.reduce(MapOp::kAdd, padded, {rank - 1, rank + 1});
  const Value visible = b.select(b.equal(b.map(MapOp::kRem, {counts, integer(kMasked)}), integer(0)), integer(0),
                                 integer(prim::Attention::kIsVisible));
  const Value masked = b.select(b.less(counts, integer(kMasked)), integer(0), integer(prim::Attention::kIsMasked));
  return b.reshape(visible + masked, blocks);
}

}  // namespace

std::vector<int> origin_of(const Rewriter& rewriter, Value mask) {
  const std::vector<int>& sources = (mask->inputs.empty() ? rewriter.users(mask).front() : mask)->sources;
  return {sources.begin(), sources.begin() + (sources.empty() ? 0 : 1)};
}

Value classify_blocks(Rewriter& rewriter, const std::vector<ScoreStep>& steps, const Shape& shape, const Shape& batch,
                      prim::Attention& attention) {
  if (shape.back().range().high <= kFewKeys) return {};
  Builder& b = rewriter.builder();
  std::optional<ScopedSources> credit;
  Value mask;
  Shape masked_shape;
  bool only_masks = true;
  // From the softmax back, for as long as the steps only shift the scores.
  for (const ScoreStep& step : std::views::reverse(steps)) {
    if (is_neutral(step)) continue;
    const Value own = mask_of(step);
    if (step.is_bias && is_bounded(own)) continue;
    if (step.is_bias) only_masks = false;
    const Shape own_shape = step.shape();
    const bool has_matrices = own_shape.size() >= 2 && std::equal(shape.end() - 2, shape.end(), own_shape.end() - 2);
    if (own && has_matrices && step.operand(rewriter, own).dim(-1) == shape.back() && is_shared(rewriter, own, shape) &&
        (!mask || own_shape == masked_shape)) {
      if (!credit) credit.emplace(rewriter, origin_of(rewriter, own));
      mask = mask ? mask + addend_of(rewriter, step) : addend_of(rewriter, step);
      masked_shape = own_shape;
      continue;
    }
    only_masks = false;
    if (!own) break;
  }
  if (!mask) return {};
  attention.masks_by_query = mask.dim(-2) != 1;
  attention.computes_mask = only_masks && attention.masks_by_query;
  Value states = states_of(b, mask);
  if (!only_masks) states = b.map(MapOp::kOr, {states, b.scalar(DType::kInt32, prim::Attention::kIsMasked)});
  for (Dim& extent : std::span(masked_shape).last(2)) extent = ceil_div(extent, kBlock);
  const ScopedSources only_indexes(rewriter, {});
  Shape stacked = batch;
  stacked.insert(stacked.end(), masked_shape.end() - 2, masked_shape.end());
  return b.reshape(b.expand(states, masked_shape), stacked);
}

}  // namespace steppe
