// Reshapes, transposes, slices, broadcasts, pads and joins.
#include <algorithm>
#include <map>

#include "base/fail.h"
#include "ir/builder.h"
#include "ir/stored_order.h"

namespace steppe {
namespace {

prim::View identity_view(int rank) {
  prim::View view{{}, std::vector<Expr>(rank), true};
  for (int axis = 0; axis < rank; ++axis) view.axes.push_back({axis, 1});
  return view;
}

/// `outer` applied to the result of `inner`.
prim::View compose(const prim::View& inner, const prim::View& outer) {
  prim::View view{{}, inner.starts, inner.permutes && outer.permutes};
  for (std::size_t axis = 0; axis < inner.axes.size(); ++axis) {
    const auto& from = inner.axes[axis];
    if (from.source >= 0) view.starts[from.source] = view.starts[from.source] + from.step * outer.starts[axis];
  }
  for (const auto& axis : outer.axes) {
    if (axis.source < 0) {
      view.axes.push_back(axis);
    } else {
      view.axes.push_back({inner.axes[axis.source].source, inner.axes[axis.source].step * axis.step});
    }
  }
  return view;
}

/// Whether the view shows all of `from`, in the same row-major order.
bool only_reshapes(const prim::View& view, const Shape& from, const Shape& to) {
  if (std::any_of(view.starts.begin(), view.starts.end(), [](const Expr& start) { return start != 0; })) return false;
  int next = 0;
  const auto skip_units = [&] {
    while (next < from.size() && from[next] == 1) ++next;
  };
  for (std::size_t axis = 0; axis < to.size(); ++axis) {
    if (to[axis] == 1) continue;
    skip_units();
    if (view.axes[axis].source != next || view.axes[axis].step != 1 || to[axis] != from[next]) return false;
    ++next;
  }
  skip_units();
  return next == from.size();
}

/// The order in which to store the axes of `to`, so that reshaping `from`, stored in `order`, moves nothing.
std::optional<Axes> order_after_reshape(const Shape& from, const Axes& order, const Shape& to) {
  const std::vector<AxisGroup> groups = group_axes(from, to);
  Axes wide;
  std::copy_if(order.begin(), order.end(), std::back_inserter(wide), [&](int axis) { return from[axis] != 1; });
  Axes result;
  for (auto next = wide.begin(); next != wide.end();) {
    const auto group = std::find_if(groups.begin(), groups.end(), [&](const AxisGroup& candidate) {
      return !candidate.from.empty() && candidate.from.front() == *next;
    });
    if (group == groups.end() || wide.end() - next < group->from.size()) return std::nullopt;
    if (!std::equal(group->from.begin(), group->from.end(), next)) return std::nullopt;
    next += std::ssize(group->from);
    result.insert(result.end(), group->to.begin(), group->to.end());
  }
  // An axis of extent 1 goes before the one that follows it, or else behind the one before it.
  for (int axis = static_cast<int>(to.size()); axis-- > 0;) {
    if (std::find(result.begin(), result.end(), axis) != result.end()) continue;
    auto place = axis == 0 ? result.begin() : std::find(result.begin(), result.end(), axis + 1);
    if (axis + 1 == to.size()) {
      const auto before = std::max_element(result.begin(), result.end());
      place = before == result.end() ? before : before + 1;
    }
    result.insert(place, axis);
  }
  return result;
}

/// The stored order of a Concat of `shape`.
std::optional<Axes> joining_order(const Values& parts, int axis, const Shape& shape) {
  // An input that grows along the axis is a cache, which is larger than what joins it and leaves as it came.
  const auto is_cache = [&](Value part) { return part->is<prim::Input>() && !part.dim(axis).is_constant(); };
  if (std::ranges::any_of(parts, is_cache)) return std::nullopt;
  std::map<std::optional<Axes>, int> votes;
  for (const Value part : parts) {
    if (!part->is_constant && !part->is<prim::Known>()) ++votes[stored_order(part)];
  }
  // Parts that share a transposed order came by it through convolutions, whose channels should stay last.
  for (const auto& [order, count] : votes) {
    if (order && 2 * count > std::ssize(parts)) return order;
  }
  return leading_order(parts, shape);
}

}  // namespace

Value Builder::view(Value x, prim::View view, Shape shape) {
  if (const auto* inner = x->as<prim::View>()) {
    view = compose(*inner, view);
    x = x->inputs[0];
  }
  for (auto& axis : view.axes) {
    if (axis.source < 0 || axis.step == 0) axis = {};
  }
  if (only_reshapes(view, x.shape(), shape)) return reshape_in_stored_order(x, shape);
  return add(std::move(view), {x}, x.dtype(), std::move(shape));
}

Value Builder::reshape_in_stored_order(Value x, const Shape& shape) {
  if (x->is<prim::Reshape>() && x.shape() != shape) x = x->inputs[0];
  if (x.shape() == shape) return x;
  if (x->is<prim::Iota>() && x.size() == product(shape)) {
    const auto axis = std::find(shape.begin(), shape.end(), x.size());
    if (axis != shape.end()) return iota(*axis, static_cast<int>(axis - shape.begin()), static_cast<int>(shape.size()));
  }
  // Where the axes of a View only come and go, or split, the result is a View too.
  if (const auto* inner = x->as<prim::View>(); inner != nullptr && !inner->permutes) {
    const std::vector<AxisGroup> groups = group_axes(x.shape(), shape);
    if (std::all_of(groups.begin(), groups.end(), [](const AxisGroup& group) { return group.from.size() == 1; })) {
      prim::View split{std::vector<prim::View::Axis>(shape.size()), std::vector<Expr>(x.rank())};
      for (const AxisGroup& group : groups) {
        Expr step = 1;
        for (auto axis = group.to.rbegin(); axis != group.to.rend(); step = step * shape[*axis++]) {
          split.axes[*axis] = {group.from.front(), step};
        }
      }
      return add(compose(*inner, split), {x->inputs[0]}, x.dtype(), shape);
    }
  }
  return add(prim::Reshape{}, {x}, x.dtype(), shape);
}

Value Builder::reshape(Value x, const Shape& shape) {
  if (x.shape() == shape) return x;
  for (const Dim& dim : shape) require(steppe::less_equal(0, dim), "an extent of {} is not possible.", {dim});
  require_equal(x.size(), product(shape), "the input has {} elements, but the new shape holds {}.");
  if (const auto order = stored_order(x)) {
    if (const auto next = order_after_reshape(x.shape(), *order, shape)) {
      return transpose(reshape_in_stored_order(transpose(x, *order), permuted(shape, *next)), inverse(*next));
    }
  }
  return reshape_in_stored_order(x, shape);
}

Value Builder::transpose(Value x, const Axes& permutation) {
  const Axes all = axis_range(0, x.rank());
  if (!std::is_permutation(all.begin(), all.end(), permutation.begin(), permutation.end())) {
    fail(ErrorKind::kInvalidModel, "the permutation must name each of the input's {} axes once.", x.rank());
  }
  if (permutation == all) return x;
  prim::View reordered = identity_view(x.rank());
  reordered.axes = permuted(reordered.axes, permutation);
  return view(x, std::move(reordered), permuted(x.shape(), permutation));
}

Value Builder::move_axis(Value x, int axis, int position) {
  Axes order = axis_range(0, x.rank());
  order.erase(order.begin() + axis);
  order.insert(order.begin() + position, axis);
  return transpose(x, order);
}

Value Builder::unsqueeze(Value x, Axes axes) {
  std::sort(axes.begin(), axes.end());
  Shape shape = x.shape();
  for (const int axis : axes) shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value Builder::squeeze(Value x, const Axes& axes) {
  Shape proven = x.shape();
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::find(axes.begin(), axes.end(), axis) == axes.end()) {
      shape.push_back(x.dim(axis));
    } else {
      require(steppe::equal(x.dim(axis), 1), "axis {} has extent {}, but only one of 1 can be removed.",
              {axis, x.dim(axis)});
      proven[axis] = 1;
    }
  }
  return reshape(relabel(x, proven), shape);
}

Value Builder::slice(Value x, int axis, const Expr& start, const Dim& count, const Expr& step) {
  if (start == 0 && step == 1 && count == x.dim(axis)) return x;
  if (const Value prefix = start == 0 && step == 1 ? sorted_prefix(x, axis, count) : Value()) return prefix;
  prim::View part = identity_view(x.rank());
  part.permutes = false;
  part.starts[axis] = start;
  part.axes[axis].step = count == 1 ? 1 : step;
  Shape shape = x.shape();
  shape[axis] = count;
  return view(x, std::move(part), std::move(shape));
}

Value Builder::expand(Value x, const Shape& shape) {
  const int added = static_cast<int>(shape.size()) - x.rank();
  if (added < 0) fail(ErrorKind::kInvalidModel, "{} cannot be broadcast to {}.", describe(x), to_string(shape));
  x = unsqueeze(x, axis_range(0, added));
  if (x.shape() == shape) return x;
  prim::View wider = identity_view(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim& from = x.dim(axis);
    const Dim& to = shape[axis];
    if (from == to) continue;
    const Expr repeats = may_broadcast(from, to) ? steppe::equal(from, 1) : 0;
    require(either(repeats, steppe::equal(from, to)), "an extent of {} cannot be broadcast to {}.", {from, to});
    // One atom, so that the steps of a chain of broadcasts multiply to one term.
    wider.axes[axis].step = steppe::select(repeats, 0, 1);
    wider.permutes = wider.permutes && repeats == 0;
  }
  return view(x, std::move(wider), shape);
}

Value Builder::relabel(Value x, const Shape& shape) {
  return x.shape() == shape ? x : view(x, identity_view(x.rank()), shape);
}

Value Builder::windows(Value x, int axis, const Dim& count, const Expr& stride, const Dim& taps, const Expr& dilation) {
  prim::View sliding = identity_view(x.rank());
  sliding.permutes = false;
  sliding.axes[axis].step = stride;
  sliding.axes.push_back({axis, dilation});
  Shape shape = x.shape();
  shape[axis] = count;
  shape.push_back(taps);
  return view(x, std::move(sliding), std::move(shape));
}

Value Builder::pad(Value x, const std::vector<Dim>& before, const std::vector<Dim>& after, Value fill) {
  if (const auto order = stored_order(x)) {
    return transpose(pad(transpose(x, *order), permuted(before, *order), permuted(after, *order), fill),
                     inverse(*order));
  }
  prim::Pad amounts;
  Shape padded;
  for (int axis = 0; axis < x.rank(); ++axis) {
    amounts.before.push_back(steppe::max(before[axis], 0));
    amounts.after.push_back(steppe::max(after[axis], 0));
    padded.push_back(amounts.before.back() + x.dim(axis) + amounts.after.back());
  }
  Value result = padded == x.shape() ? x : add(amounts, {x, cast(reshape(fill, {}), x.dtype())}, x.dtype(), padded);
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim extent = before[axis] + x.dim(axis) + after[axis];
    if (extent == padded[axis]) continue;
    require(steppe::less_equal(0, extent), "the pads remove more than the axis's {} elements.", {x.dim(axis)});
    result = slice(result, axis, amounts.before[axis] - before[axis], extent);
  }
  return result;
}

Value Builder::concat(Values parts, int axis) {
  Shape shape = parts.at(0).shape();
  shape.at(axis) = 0;
  for (const Value part : parts) {
    if (part.dtype() != parts[0].dtype() || part.rank() != parts[0].rank()) {
      fail(ErrorKind::kInvalidModel, "{} and {} cannot be joined: their types and ranks must agree.",
           describe(parts[0]), describe(part));
    }
    for (int other = 0; other < part.rank(); ++other) {
      shape[other] = other == axis ? shape[axis] + part.dim(axis)
                                   : require_equal(shape[other], part.dim(other),
                                                   fmt::format("the inputs have extents {{}} and {{}} on axis {}, "
                                                               "but may differ only on axis {}.",
                                                               other, axis));
    }
  }
  const DType dtype = parts[0].dtype();
  std::erase_if(parts, [&](Value part) { return part.dim(axis) == 0; });
  if (parts.empty()) return known(dtype, shape, {0});
  for (Value& part : parts) {
    Shape own = shape;
    own[axis] = part.dim(axis);
    part = relabel(part, own);
  }
  if (parts.size() == 1) return parts[0];
  const Axes order = joining_order(parts, axis, shape).value_or(axis_range(0, parts[0].rank()));
  for (Value& part : parts) part = transpose(part, order);
  const Axes back = inverse(order);
  return transpose(add(prim::Concat{back[axis]}, std::move(parts), dtype, permuted(shape, order)), back);
}

Value Builder::stored(Value x) {
  if (const auto order = stored_order(x)) return transpose(stored(transpose(x, *order)), inverse(*order));
  return x->is<prim::Stored, prim::Input, prim::Constant>() ? x : add(prim::Stored{}, {x}, x.dtype(), x.shape());
}

}  // namespace steppe
