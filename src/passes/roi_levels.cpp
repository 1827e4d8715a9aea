// A feature pyramid pools each region from one of its levels. Exporters write that as a NonZero, a RoiAlign and a
// scatter into zeros for each level. One RoiAlign that takes each region's level does the same.
#include <algorithm>
#include <unordered_map>

#include "passes/rewriter.h"

namespace steppe {
namespace {

/// Each has its own code in the kernel.
constexpr std::size_t kMaxLevels = 8;

/// A scatter of the regions that `places`, a Compact, has found.
struct Level {
  Value scatter;
  Value align;
  Value places;
};

/// Whether row i of a View or Reshape is made of row i of its input alone.
bool keeps_rows(Value x) {
  if (x->inputs[0].rank() == 0 || x.rank() == 0 || x.dim(0) != x->inputs[0].dim(0)) return false;
  const auto* view = x->as<prim::View>();
  return view == nullptr || (view->starts[0] == 0 && view->axes[0].source == 0 && view->axes[0].step == 1 &&
                             std::ranges::count(view->axes, 0, &prim::View::Axis::source) == 1);
}

bool passes_axis(Value index, int axis, const Dim& extent) {
  if (extent == 1) return uniform_constant(index) == 0;
  return index->is<prim::Iota>() && index->as<prim::Iota>()->axis == axis && index.size() == extent;
}

/// Whether a Gather with these inputs takes each element where it is.
bool takes_all(const Values& inputs) {
  const Value data = inputs[0];
  return std::ranges::all_of(axis_range(0, data.rank()), [&](int axis) {
    const Value index = inputs[axis + 1];
    const Value iota = index->is<prim::Reshape>() ? index->inputs[0] : index;
    return iota->is<prim::Iota>() && iota.size() == data.dim(axis) && index.dim(axis) == data.dim(axis);
  });
}

bool is_in_range(Value index, const Dim& extent) {
  if (base_of(index)->is<prim::Iota>()) return base_of(index).size() == extent;
  return !index->elements.empty() && std::ranges::all_of(index->elements, [&](const Expr& place) {
    return both(less_equal(0, place), less(place, extent)) == 1;
  });
}

std::optional<Level> level_of(const Rewriter& r, Value scatter) {
  if (!scatter->is<prim::Scatter>() || scatter->as<prim::Scatter>()->op || scatter.rank() != 4) return std::nullopt;
  Value align = scatter->inputs.back();
  if (align->is_map(MapOp::kCast) && r.only_user(align)) align = align->inputs[0];
  Value places = scatter->inputs[1];
  while (places->is<prim::View, prim::Reshape>() && keeps_rows(places)) places = places->inputs[0];
  if (!align->is<prim::RoiAlign>() || !r.only_user(align) || !places->is<prim::Compact>() ||
      places.dim(0) != align.dim(0) || places->inputs[0].size() != scatter.dim(0))
    return std::nullopt;
  for (int axis = 1; axis < scatter.rank(); ++axis) {
    if (align.dim(axis) != scatter.dim(axis) || !passes_axis(scatter->inputs[axis + 1], axis, scatter.dim(axis)))
      return std::nullopt;
  }
  return Level{scatter, align, places};
}

/// The levels that end in `scatter`, first to last, or none.
std::vector<Level> levels_of(const Rewriter& r, Value scatter) {
  std::vector<Level> levels;
  for (; uniform_constant(scatter) != 0; scatter = scatter->inputs[0]) {
    const auto level = level_of(r, scatter);
    if (!level || levels.size() == kMaxLevels) return {};
    if (!levels.empty()) {
      const auto& own = *level->align->as<prim::RoiAlign>();
      const auto& later = *levels[0].align->as<prim::RoiAlign>();
      if (!r.only_user(scatter) || own.samples != later.samples || own.takes_max != later.takes_max) return {};
    }
    levels.insert(levels.begin(), *level);
  }
  return levels;
}

/// Rebuilds what is computed for each row that a Compact has found, for all the rows of its mask.
class Uncompactor {
 public:
  Uncompactor(Rewriter& r, Value places)
      : r_(r), b_(r.builder()), places_(places), count_(places.dim(0)), mask_(r[places->inputs[0]]) {}

  /// Null unless each row depends on its own place alone.
  Value all_rows(Value old) {
    if (!has_count(old.shape())) return r_[old];
    if (!rebuilt_.contains(old)) rebuilt_[old] = rebuild(old);
    return rebuilt_.at(old);
  }
  Value mask() const { return mask_; }
  /// What the rows that were not found need, so that they cannot fail.
  const Expr& assumption() const { return assumption_; }

 private:
  bool has_count(std::span<const Expr> exprs) const {
    return std::ranges::any_of(exprs, [&](const Expr& expr) { return mentions_count(expr, count_); });
  }

  Value rebuild(Value old) {
    if (old == places_) return b_.iota(mask_.dim(0));
    Primitive primitive = r_.definitions()(old->primitive);
    bool is_counted = has_count(old->elements) || has_count(std::span(old.shape()).subspan(1));
    for_each_expr(primitive, [&](Expr& expr) { is_counted = is_counted || mentions_count(expr, count_); });
    const bool is_row_wise = old->is<prim::Map, prim::Gather, prim::Known>() ||
                             (old->is<prim::View, prim::Reshape>() && keeps_rows(old)) ||
                             (old->is<prim::Concat>() && old->as<prim::Concat>()->axis != 0);
    if (old.dim(0) != count_ || is_counted || !is_row_wise) return {};
    const bool picks_in_rows = old->is<prim::Gather>() && has_count(old->inputs[0].shape());
    if (picks_in_rows && !passes_axis(old->inputs[1], 0, count_)) return {};
    Values inputs;
    for (const Value input : old->inputs) {
      inputs.push_back(picks_in_rows && inputs.size() == 1 ? b_.iota(mask_.dim(0), 0, old.rank()) : all_rows(input));
      if (!inputs.back()) return {};
    }
    Shape shape = r_.definitions()(old.shape());
    shape[0] = mask_.dim(0);
    b_.set_sources(old->sources);
    if (auto* gather = std::get_if<prim::Gather>(&primitive)) {
      if (inputs[0].shape() == shape && takes_all(inputs)) return inputs[0];
      spare_other_rows(*gather, inputs);
    }
    return b_.add(std::move(primitive), std::move(inputs), old.dtype(), shape, r_.definitions()(old->elements));
  }

  void spare_other_rows(prim::Gather& gather, Values& inputs) {
    for (int axis = 0; axis < inputs[0].rank(); ++axis) {
      Value& index = inputs[axis + 1];
      const Dim& extent = inputs[0].dim(axis);
      if (is_in_range(index, extent)) gather.checked[axis] = false;
      if (!gather.checked[axis]) continue;
      Shape column(index.rank(), 1);
      column[0] = mask_.dim(0);
      index = b_.select(plain_reshape(mask_, column), index, b_.scalar(index.dtype(), 0));
      assumption_ = both(assumption_, less(0, extent));
    }
  }

  Rewriter& r_;
  Builder& b_;
  Value places_;
  Expr count_;
  Value mask_;
  Expr assumption_ = 1;
  std::unordered_map<Value, Value> rebuilt_;
};

Value merge(Rewriter& r, const std::vector<Level>& levels) {
  using enum prim::RoiAlign::Operand;
  Builder& b = r.builder();
  const Value last = levels.back().scatter;
  const Value count = b.scalar(levels.size());
  Value pictures = b.scalar(-1);
  Values boxes;
  Values features;
  Values absorbed;
  Expr assumption = 1;
  for (const auto& [scatter, align, places] : levels) {
    Uncompactor rows(r, places);
    const Value images = rows.all_rows(align->inputs[kImages]);
    if (!images || !boxes.emplace_back(rows.all_rows(align->inputs[kBoxes]))) return {};
    pictures = b.select(rows.mask(), images * count + b.scalar(features.size()), pictures);
    features.push_back(r[align->inputs[kFeatures]]);
    absorbed.insert(absorbed.end(), {scatter, align, places});
    assumption = both(assumption, rows.assumption());
  }
  if (assumption != 1 && !r.target().may_assume) return {};
  r.absorb(absorbed);
  if (assumption != 1)
    b.add(prim::Check{.condition = assumption, .message = "an axis is empty", .is_assumption = true}, {}, DType::kBool,
          {});
  // A level follows from rounded numbers, so two kernels that computed it might disagree.
  pictures = b.stored(pictures);
  const Value level = plain_reshape(b.map(MapOp::kRem, {pictures, count}), {pictures.dim(0), 1});
  Values operands{features[0], boxes[0], pictures};
  for (std::size_t i = 1; i < levels.size(); ++i) {
    operands[kBoxes] = b.select(b.equal(level, b.scalar(i)), boxes[i], operands[kBoxes]);
    operands.push_back(features[i]);
  }
  return b.cast(b.add(levels[0].align->primitive, operands, DType::kFloat32, r.definitions()(last.shape())),
                last.dtype());
}

}  // namespace

std::unique_ptr<Graph> merge_roi_levels(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) {
    const std::vector<Level> levels = value->is<prim::Scatter>() ? levels_of(r, value) : std::vector<Level>();
    const Value merged = levels.empty() ? Value() : merge(r, levels);
    if (!merged) r.builder().set_sources(value->sources);
    return merged;
  });
}

}  // namespace steppe
