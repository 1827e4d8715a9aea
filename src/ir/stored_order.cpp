#include "ir/stored_order.h"

#include <algorithm>

#include "ir/builder.h"

#include "ir/plain_views.h"

namespace steppe {
namespace {

Axes wide_axes(const Shape& shape) {
  Axes axes;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] != 1) axes.push_back(axis);
  }
  return axes;
}

/// Adds to `group` the shortest runs from `from[i]` and `to[j]` with equal products, or else all that is left.
AxisGroup next_group(const Shape& from_shape, const Shape& to_shape, const Axes& from, const Axes& to) {
  Expr left = 1;
  for (auto i = from.begin(); i != from.end(); ++i) {
    left = left * from_shape[*i];
    Expr right = 1;
    for (auto j = to.begin(); j != to.end(); ++j) {
      right = right * to_shape[*j];
      // Neither side may run out alone: what is left of the other would be in no group.
      if (left == right && (i + 1 == from.end()) == (j + 1 == to.end()))
        return {{from.begin(), i + 1}, {to.begin(), j + 1}};
    }
  }
  return {from, to};
}

}  // namespace

std::optional<Axes> stored_order(Value x) {
  const auto* view = x->as<prim::View>();
  if (view == nullptr) return std::nullopt;
  // An axis with no source stays behind the one before it.
  std::vector<int> keys;
  std::vector<bool> seen(view->starts.size());
  int last_wide = -1;
  bool in_order = true;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int source = view->axes[axis].source;
    keys.push_back(source >= 0 || keys.empty() ? source : keys.back());
    if (source < 0) continue;
    if (seen[source]) return std::nullopt;  // Sliding windows are not stored in any order.
    seen[source] = true;
    if (x.dim(axis) == 1) continue;
    in_order = in_order && source > last_wide;
    last_wide = source;
  }
  if (in_order) return std::nullopt;
  Axes order = axis_range(0, x.rank());
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return keys[a] < keys[b]; });
  return order;
}

bool are_scores(Value x) {
  constexpr int kMostSteps = 8;
  for (int step = 0; step < kMostSteps && x->is<prim::Map, prim::Reshape>(); ++step) x = main_input(x);
  return x->is<prim::MatMul>() && x.rank() >= 3 && !x->inputs[prim::MatMul::kB]->is_constant &&
         x->inputs[prim::MatMul::kA].dim(-1).is_constant();
}

std::optional<Axes> leading_order(const Values& operands, const Shape& shape) {
  const auto weight = [&](Value x) {
    const auto* view = x->as<prim::View>();
    int full_axes = 0;
    for (int axis = 0; axis < x.rank(); ++axis) {
      const bool repeats = view != nullptr && view->axes[axis].source < 0;
      if (shape[axis] != 1 && x.dim(axis) != 1 && !repeats) ++full_axes;
    }
    return std::tuple(!x->is<prim::Known>(), full_axes, !x->is_constant, are_scores(x),
                      (view != nullptr ? x->inputs[0] : x)->id);
  };
  return stored_order(
      *std::max_element(operands.begin(), operands.end(), [&](Value a, Value b) { return weight(a) < weight(b); }));
}

std::vector<AxisGroup> group_axes(const Shape& from_shape, const Shape& to_shape) {
  Axes from = wide_axes(from_shape);
  Axes to = wide_axes(to_shape);
  // Trailing axes first: the one extent that could not be proven is usually a leading one.
  std::vector<AxisGroup> trailing;
  while (from.size() > 1 && to.size() > 1 && from_shape[from.back()] == to_shape[to.back()]) {
    trailing.push_back({{from.back()}, {to.back()}});
    from.pop_back();
    to.pop_back();
  }
  std::vector<AxisGroup> groups;
  while (!from.empty() || !to.empty()) {
    groups.push_back(next_group(from_shape, to_shape, from, to));
    from.erase(from.begin(), from.begin() + std::ssize(groups.back().from));
    to.erase(to.begin(), to.begin() + std::ssize(groups.back().to));
  }
  groups.insert(groups.end(), trailing.rbegin(), trailing.rend());
  return groups;
}

}  // namespace steppe
