#include "plan/indexing.h"

#include <algorithm>

#include "ir/stored_order.h"
#include "plan/index_math.h"

namespace steppe {
namespace {

Index reshape_index(const Index& index, const Shape& from, const Shape& to) {
  Index result(to.size());
  for (const AxisGroup& group : group_axes(from, to)) {
    Expr flat;
    for (const int axis : group.from) flat = flat * from[axis] + index[axis];
    const Index parts = unflatten(join_remainders(flat), permuted(to, group.to));
    for (std::size_t i = 0; i < parts.size(); ++i) result[group.to[i]] = parts[i];
  }
  return result;
}

}  // namespace

Index unflatten(const Expr& flat, const Shape& shape) {
  const auto outermost =
      std::find_if(shape.begin(), shape.end(), [](const Dim& dim) { return dim != 1; }) - shape.begin();
  Index index(shape.size());
  Expr rest = flat;
  for (auto axis = std::ssize(shape) - 1; axis > outermost; --axis) {
    if (shape[axis] == 1) continue;
    const DivMod parts = divide_index(rest, shape[axis]);
    index[axis] = parts.remainder;
    rest = parts.quotient;
  }
  if (outermost < shape.size()) index[outermost] = rest;
  return index;
}

Index index_in_input(const Node& view, const Index& index) {
  const auto* strided = view.as<prim::View>();
  if (strided == nullptr) return reshape_index(index, view.shape, view.inputs[0].shape());
  Index result = strided->starts;
  for (std::size_t axis = 0; axis < index.size(); ++axis) {
    const auto& from = strided->axes[axis];
    if (from.source >= 0) result[from.source] = result[from.source] + from.step * index[axis];
  }
  return result;
}

Index index_in_result(const Node& view, const Index& index) {
  const auto* strided = view.as<prim::View>();
  if (strided == nullptr) return reshape_index(index, view.inputs[0].shape(), view.shape);
  Index result;
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    const int source = strided->axes[axis].source;
    result.push_back(source < 0 || view.shape[axis] == 1 ? 0 : index[source] - strided->starts[source]);
  }
  return result;
}

Expr offset_of(const Placement& placement, const Index& index) {
  Expr offset = placement.offset;
  for (std::size_t axis = 0; axis < index.size(); ++axis) offset = offset + index[axis] * placement.strides[axis];
  return join_remainders(offset);
}

Shape without_trailing_units(Shape shape) {
  while (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

bool crosses_layouts(Value value) {
  constexpr std::int64_t kLongAxis = 16;
  const auto* view = value->as<prim::View>();
  if (view == nullptr || !view->permutes) return false;
  const Shape from = without_trailing_units(value->inputs[0].shape());
  const Shape to = without_trailing_units(value.shape());
  if (from.empty() || to.empty()) return false;
  const int source = view->axes[to.size() - 1].source;
  return source >= 0 && source + 1 != from.size() &&
         std::min(from.back().range().high, to.back().range().high) >= kLongAxis;
}

bool is_crop(Value value) {
  const auto* view = value->as<prim::View>();
  if (view == nullptr || view->permutes || value.rank() != value->inputs[0].rank()) return false;
  const auto is_known = [](const Expr& extent) { return !extent.has(Origin::kCount) && !extent.has(Origin::kData); };
  for (int axis = 0; axis < value.rank(); ++axis) {
    const bool is_kept = view->axes[axis].source == axis && view->axes[axis].step == 1;
    const bool is_single = value.dim(axis) == 1 && view->axes[axis].source < 0;
    if ((!is_kept && !is_single) || !is_known(view->starts[axis]) || !is_known(value.dim(axis))) return false;
  }
  return value.rank() > 0 && value.dim(-1) == value->inputs[0].dim(-1);
}

Placement row_major_placement(int buffer, const Shape& shape, int row_multiple) {
  const bool padded = row_multiple > 1;
  Placement placement{buffer, 0, std::vector<Expr>(shape.size()), padded};
  Expr stride = 1;
  for (auto axis = shape.size(); axis-- > 0;) {
    placement.strides[axis] = stride;
    stride = stride * (padded && axis + 1 == shape.size() ? round_up(shape[axis], row_multiple) : shape[axis]);
  }
  return placement;
}

std::optional<Placement> viewed_placement(Value value, Value base, const Placement& placement) {
  if (value == base) return placement;
  Index index;
  for (int axis = 0; axis < value.rank(); ++axis) index.push_back(Expr::coordinate(axis, value.dim(axis)));
  for (Value view = value; view != base; view = view->inputs[0]) index = index_in_input(*view, index);
  const LocalForm offset = local_form(offset_of(placement, index));
  Placement result{placement.buffer, offset.host, std::vector<Expr>(value.rank())};
  for (const auto& [atoms, scale] : offset.terms) {
    if (atoms.node()->kind != ExprNode::Kind::kSymbol) return std::nullopt;
    result.strides[atoms.node()->id] = scale;
  }
  return result;
}

}  // namespace steppe
