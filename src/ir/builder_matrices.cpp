// Sliding windows, convolutions and matrix products.
#include <algorithm>

#include "base/fail.h"
#include "ir/builder.h"
#include "ir/byte_products.h"
#include "ir/stored_order.h"

namespace steppe {
namespace {

void require_one_type(Value a, Value b) {
  if (a.dtype() != b.dtype()) {
    fail(ErrorKind::kInvalidModel, "the operands are {} and {}, but must have one type.", name_of(a.dtype()),
         name_of(b.dtype()));
  }
}

Shape leading(const Shape& shape, int dropped) { return {shape.begin(), shape.end() - dropped}; }

Shape extended(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

/// Drops the last taps along an axis if they lie past the end of x [batch, spatial..., channels] in every window.
prim::Window without_unreached_taps(prim::Window window, const Shape& x) {
  for (std::size_t axis = 0; axis < window.taps.size(); ++axis) {
    const auto reached = ceil_div(window.before[axis] + x[axis + 1], window.dilations[axis]).constant();
    if (!reached || *reached < 1 || *reached >= window.taps[axis]) continue;
    window.after[axis] = window.after[axis] - Expr(window.taps[axis] - *reached) * window.dilations[axis];
    window.taps[axis] = *reached;
  }
  return window;
}

/// The window along `axis` alone. What is left in `window` leaves that axis as it is.
prim::Window take_axis(prim::Window& window, std::ptrdiff_t axis) {
  const std::vector<std::int64_t> ones(window.taps.size(), 1);
  prim::Window part{ones, ones, ones, Shape(ones.size()), Shape(ones.size())};
  std::swap(part.taps[axis], window.taps[axis]);
  std::swap(part.strides[axis], window.strides[axis]);
  std::swap(part.dilations[axis], window.dilations[axis]);
  std::swap(part.before[axis], window.before[axis]);
  std::swap(part.after[axis], window.after[axis]);
  return part;
}

/// Whether there is one window, which holds every element.
bool covers_input(Builder& b, const prim::Window& window, Value x) {
  for (int axis = 0; axis < window.taps.size(); ++axis) {
    const Dim& extent = x.dim(axis + 1);
    if (b.window_count(extent, window, axis) != 1 || window.dilations[axis] != 1 ||
        window.before[axis].range().low < 0 || (extent + window.before[axis]).range().high > window.taps[axis])
      return false;
  }
  return true;
}

}  // namespace

Dim Builder::window_count(const Dim& extent, const prim::Window& window, int axis) {
  if (window.taps[axis] < 1 || window.strides[axis] < 1 || window.dilations[axis] < 1) {
    fail(ErrorKind::kInvalidModel, "the kernel's extent, stride and dilation are {}, {} and {}, but must be positive.",
         window.taps[axis], window.strides[axis], window.dilations[axis]);
  }
  const Expr span = (Expr(window.taps[axis]) - 1) * window.dilations[axis] + 1;
  const Dim padded = window.before[axis] + extent + window.after[axis];
  require(steppe::less_equal(span, padded),
          "spatial axis {} has extent {} here ({} with padding), but the window needs {}. The input is too small.",
          {axis, extent, padded, span});
  return assume_at_least(floor_div(padded - span, window.strides[axis]) + 1, 1);
}

Value Builder::unfold(Value x, const prim::Window& window, Value fill) {
  Value result = pad(x, extended({0}, extended(window.before, {0})), extended({0}, extended(window.after, {0})), fill);
  for (int axis = 0; axis < window.taps.size(); ++axis) {
    result = windows(result, axis + 1, window_count(x.dim(axis + 1), window, axis), window.strides[axis],
                     window.taps[axis], window.dilations[axis]);
  }
  return result;
}

Value Builder::pool(MapOp op, Value x, const prim::Window& window) {
  // Over this many taps, a pass for each axis costs less than the trip through memory between the passes.
  constexpr std::int64_t kMaxTapsAtOnce = 64;
  // A global pool has few results, so over this many taps several threads share each.
  constexpr std::int64_t kMaxTapsOfGlobalPool = 16;
  for (int axis = 0; axis < window.taps.size(); ++axis) window_count(x.dim(axis + 1), window, axis);
  prim::Window rest = without_unreached_taps(window, x.shape());
  const auto is_wide = [](std::int64_t taps) { return taps > 1; };
  const Dim count = product(Shape(rest.taps.begin(), rest.taps.end()));
  if (count.range().high > kMaxTapsOfGlobalPool && covers_input(*this, window, x))
    return reduce(op, x, axis_range(1, x.rank() - 1));
  if (std::ranges::count_if(rest.taps, is_wide) > 1 && count.range().high > kMaxTapsAtOnce) {
    const auto axis = std::ranges::find_if(rest.taps, is_wide) - rest.taps.begin();
    const prim::Window first = take_axis(rest, axis);
    return pool(op, pool(op, x, first), rest);
  }
  // Planes stay planes, so that neighbouring results read neighbouring pixels.
  const auto stored = stored_order(x);
  const bool is_planar = stored && stored->back() > 0 && stored->back() < x.rank() - 1;
  const Axes order = is_planar ? *stored : axis_range(0, x.rank());
  const Value taps = unfold(x, rest, known(x.dtype(), {}, {identity_of(op, x.dtype())}));
  const Axes axes = axis_range(x.rank(), taps.rank());
  Axes order_of_taps = order;
  order_of_taps.insert(order_of_taps.end(), axes.begin(), axes.end());
  return transpose(squeeze(reduce(op, transpose(taps, order_of_taps), axes, /*windowed=*/true), axes), inverse(order));
}

Value Builder::conv(Value x, Value weight, const prim::Window& window, std::int64_t groups) {
  require_one_type(x, weight);
  if (is_byte(x.dtype()))
    return cast(conv(cast(x, DType::kInt32), cast(weight, DType::kInt32), window, groups), x.dtype());
  if (x.rank() != window.taps.size() + 2 || weight.rank() != x.rank()) {
    fail(ErrorKind::kInvalidModel, "the input has rank {} and the weight {}, but {} spatial axes need {}.", x.rank(),
         weight.rank(), window.taps.size(), window.taps.size() + 2);
  }
  Shape weight_shape{pin(weight.dim(0), "the number of filters")};
  for (int axis = 0; axis < window.taps.size(); ++axis) {
    weight_shape.push_back(require_equal(weight.dim(axis + 1), window.taps[axis],
                                         "the weight has extent {} where the kernel's shape has {}."));
  }
  weight_shape.emplace_back(pin(weight.dim(-1), "the filters' channels"));
  if (groups < 1 || weight_shape[0].offset() % groups != 0) {
    fail(ErrorKind::kInvalidModel, "{} filters cannot form {} groups.", weight_shape[0], groups);
  }
  const Dim channels = require_equal(
      x.dim(-1), weight_shape.back() * groups,
      fmt::format("the input has {{}} channels, but the weight needs {{}} (group={}). Channels belong on axis 1.",
                  groups));
  Shape shape{x.dim(0)};
  for (int axis = 0; axis < window.taps.size(); ++axis) shape.push_back(window_count(x.dim(axis + 1), window, axis));
  shape.push_back(weight_shape[0]);
  x = relabel(x, extended(leading(x.shape(), 1), {channels}));
  if (channels == 0) return known(x.dtype(), shape, {0});
  return add(prim::Conv{window, groups}, {x, relabel(weight, weight_shape)}, x.dtype(), shape);
}

Value Builder::matmul(Value a, Value b) {
  require_one_type(a, b);
  // Only a pass makes a `ByteProduct`.
  if (is_byte(a.dtype())) return cast(matmul(cast(a, DType::kInt32), cast(b, DType::kInt32)), a.dtype());
  if (a.rank() == 0 || b.rank() == 0)
    fail(ErrorKind::kInvalidModel, "a matrix product needs operands of rank 1 or more.");
  if (b.rank() == 1) {
    const Value columns = matmul(a, unsqueeze(b, {1}));
    return squeeze(columns, {columns.rank() - 1});
  }
  if (a.rank() == 1) {
    const Value rows = matmul(unsqueeze(a, {0}), b);
    return squeeze(rows, {rows.rank() - 2});
  }
  const Dim depth = require_equal(a.dim(-1), b.dim(-2), "the first matrix has {} columns, but the second has {} rows.");
  a = relabel(a, extended(leading(a.shape(), 1), {depth}));
  b = relabel(b, extended(leading(b.shape(), 2), {depth, b.dim(-1)}));
  const Shape batch = broadcast_shapes(leading(a.shape(), 2), leading(b.shape(), 2));
  const Shape shape = extended(batch, {a.dim(-2), b.dim(-1)});
  if (depth == 0) return known(a.dtype(), shape, {0});
  a = expand(a, extended(batch, {a.dim(-2), depth}));
  if (product(leading(b.shape(), 2)) != 1) {
    return add(prim::MatMul{}, {a, expand(b, extended(batch, {depth, b.dim(-1)}))}, a.dtype(), shape);
  }
  // One matrix serves all rows, so they may be taken in the order in which they are stored.
  Axes order = stored_order(a).value_or(axis_range(0, a.rank()));
  std::erase(order, a.rank() - 1);
  order.push_back(a.rank() - 1);
  const Values operands{transpose(a, order), reshape(b, {depth, b.dim(-1)})};
  return transpose(add(prim::MatMul{}, operands, a.dtype(), permuted(shape, order)), inverse(order));
}

}  // namespace steppe
