#include "ir/plain_views.h"

#include <algorithm>

#include "base/fail.h"

namespace steppe {

Builder& builder_of(Value x) {
  expect(x->graph->builder != nullptr, "the graph is being built");
  return *x->graph->builder;
}

Value plain_reshape(Value x, const Shape& shape) {
  return x.shape() == shape ? x : builder_of(x).add(prim::Reshape{}, {x}, x.dtype(), shape);
}

Value plain_pad(Value x, const std::vector<Dim>& before, const std::vector<Dim>& after, Value fill) {
  Shape shape = x.shape();
  for (int axis = 0; axis < x.rank(); ++axis) shape[axis] = before[axis] + shape[axis] + after[axis];
  return shape == x.shape() ? x : builder_of(x).add(prim::Pad{before, after}, {x, fill}, x.dtype(), shape);
}

Value pad_rows_to_multiple(Value x, const Expr& elements) {
  Shape after(x.rank(), 0);
  after.back() = round_up(x.dim(-1), elements) - x.dim(-1);
  return plain_pad(x, Shape(x.rank(), 0), after, builder_of(x).scalar(x.dtype(), 0));
}

Value stored_in_order(Value x, const Axes& order) {
  const Value reordered = builder_of(x).transpose(x, order);
  const Value stored = builder_of(x).add(prim::Stored{}, {reordered}, x.dtype(), reordered.shape());
  // Not marked as permuting, or the planner would fold the view of a constant as well.
  prim::View back{{}, std::vector<Expr>(x.rank())};
  for (const int source : inverse(order)) back.axes.push_back({source, 1});
  return builder_of(x).add(std::move(back), {stored}, x.dtype(), x.shape());
}

Value base_of(Value value) {
  while (value->is<prim::View, prim::Reshape>()) value = value->inputs[0];
  return value;
}

bool is_rearrangement(Value value) {
  return value->is<prim::Reshape>() || (value->is<prim::View>() && value->as<prim::View>()->permutes);
}

bool widens_half(Value value) {
  return value->is_map(MapOp::kCast) && value.dtype() == DType::kFloat32 && is_half(value->inputs[0].dtype());
}

bool keeps_values(Value value) { return is_rearrangement(value) || widens_half(value); }

bool is_trigonometric(Value value) {
  return value->is_map(MapOp::kSin) || value->is_map(MapOp::kCos) || value->is_map(MapOp::kTan);
}

Value main_input(Value x) {
  const auto whole = std::ranges::find(x->inputs, x.size(), &Value::size);
  return x->is<prim::Map>() && whole != x->inputs.end() ? *whole : x->inputs[0];
}

std::optional<Axes> permutation_of(Value x) {
  const auto* view = x->as<prim::View>();
  if (view == nullptr || !view->permutes) return std::nullopt;
  Axes order;
  for (const auto& axis : view->axes) order.push_back(axis.source);
  return std::ranges::is_permutation(order, axis_range(0, x->inputs[0].rank())) ? std::optional(order) : std::nullopt;
}

int which_half(Value x) {
  const auto* view = x->as<prim::View>();
  if (view == nullptr || x.rank() == 0 || x.rank() != x->inputs[0].rank() || !x.dim(-1).is_constant()) return -1;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const bool is_last = axis + 1 == x.rank();
    const bool is_kept = x.dim(axis) == 1 || (view->axes[axis].source == axis && view->axes[axis].step == 1);
    if (!is_kept || x->inputs[0].dim(axis) != x.dim(axis) * (is_last ? 2 : 1) || (!is_last && view->starts[axis] != 0))
      return -1;
  }
  return view->starts.back() == 0 ? 0 : view->starts.back() == x.dim(-1) ? 1 : -1;
}

}  // namespace steppe
