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

/// Whether these axes of a View split one of its input's, as heads and their elements do.
bool are_nested(Value x, int outer, int inner) {
  const auto& axes = x->as<prim::View>()->axes;
  const Expr span = axes[inner].step * x.dim(inner);
  return span.constant() > 0 && axes[outer].step == span;
}

}  // namespace

std::optional<Axes> stored_order(Value x) {
  const auto* view = x->as<prim::View>();
  if (view == nullptr) return std::nullopt;
  // An axis with no source stays behind the one before it.
  using Key = std::pair<int, std::int64_t>;
  std::vector<Key> keys;
  Key last_wide{-1, 0};
  bool splits = false;
  bool in_order = true;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int source = view->axes[axis].source;
    keys.push_back(source >= 0 || keys.empty() ? Key{source, -view->axes[axis].step.constant().value_or(0)}
                                               : keys.back());
    if (source < 0) continue;
    for (int earlier = 0; earlier < axis; ++earlier) {
      if (view->axes[earlier].source != source) continue;
      // Sliding windows are not stored in any order.
      if (!are_nested(x, earlier, axis) && !are_nested(x, axis, earlier)) return std::nullopt;
      splits = true;
    }
    if (x.dim(axis) == 1) continue;
    in_order = in_order && keys.back() > last_wide;
    last_wide = keys.back();
  }
  // Heads that are cut from a wider tensor still have whole rows, so they may stay as attention wants them.
  if (in_order || (splits && std::ranges::max(keys) == keys.back())) return std::nullopt;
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
