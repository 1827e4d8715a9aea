#include "passes/zero_points.h"

#include <algorithm>

#include "ir/plain_views.h"

namespace steppe {
namespace {

/// Up to this size, a table of corrections stays in a GPU's caches.
constexpr std::int64_t kMostTableEntries = 1 << 16;

Value widened(Value codes) { return builder_of(codes).cast(codes, DType::kInt32); }

Value centred(const CentredCodes& operand) {
  return operand.zero_point ? widened(operand.codes) - operand.zero_point : widened(operand.codes);
}

/// `x` as the last axis of a tensor of `rank`.
Value as_channels(Value x, int rank) {
  Shape shape(rank, 1);
  shape.back() = x.size();
  return builder_of(x).reshape(x, shape);
}

/// The most taps that padding of this extent hides from one window.
std::int64_t most_hidden(const Dim& padding, const prim::Window& window, int axis) {
  const std::int64_t reach =
      std::clamp<std::int64_t>(padding.range().high, 0, window.taps[axis] * window.dilations[axis]);
  return (reach + window.dilations[axis] - 1) / window.dilations[axis];
}

/// Windows along an axis differ in how many taps are hidden at the start, and how many at the end.
std::int64_t border_kinds(const prim::Window& window, int axis) {
  return (most_hidden(window.before[axis], window, axis) + 1) * (most_hidden(window.after[axis], window, axis) + 1);
}

Dim border_kinds(const prim::Window& window) {
  Dim kinds = 1;
  for (int axis = 0; axis < window.taps.size(); ++axis) kinds = kinds * border_kinds(window, axis);
  return kinds;
}

/// For each pixel and output of a convolution of `x`, the sum of the int32 weights that meet no padding.
Value visible_weights(Value x, Value weight, const prim::Window& window, const Shape& shape) {
  Builder& b = builder_of(x);
  const int rank = x.rank();
  const int spatial = rank - 2;
  // From [outputs, taps...] to [kinds..., outputs], an axis at a time.
  Value table = b.squeeze(b.reduce(MapOp::kAdd, weight, {rank - 1}), {rank - 1});
  if (border_kinds(window) == 1) return as_channels(b.reduce(MapOp::kAdd, table, axis_range(1, rank - 1)), rank);
  Values places;
  for (int axis = 0; axis < spatial; ++axis) {
    const std::int64_t taps = window.taps[axis];
    const std::int64_t most_first = most_hidden(window.before[axis], window, axis);
    const std::int64_t most_last = most_hidden(window.after[axis], window, axis);
    const Value kind = b.iota(border_kinds(window, axis), axis + 1, rank);
    const Value tap = b.iota(taps, axis + 2, rank);
    const Value is_visible =
        b.map(MapOp::kAnd, {b.less_equal(kind / b.scalar(most_last + 1), tap),
                            b.less(tap + b.map(MapOp::kRem, {kind, b.scalar(most_last + 1)}), b.scalar(taps))});
    const Value terms = b.select(is_visible, b.unsqueeze(table, {axis + 1}), b.scalar(DType::kInt32, 0));
    table = b.squeeze(b.reduce(MapOp::kAdd, terms, {axis + 2}), {axis + 2});

    const auto number = [&](const Expr& value) { return b.cast(b.scalar(value), DType::kInt32); };
    const std::int64_t dilation = window.dilations[axis];
    const auto hidden = [&](Value beyond, std::int64_t most) {
      return b.min(b.max(beyond + number(dilation - 1), number(0)) / number(dilation), number(most));
    };
    const Value start = b.cast(b.iota(shape[axis + 1], axis + 1, rank), DType::kInt32) * number(window.strides[axis]);
    const Expr overhang = Expr((taps - 1) * dilation + 1) - window.before[axis] - x.dim(axis + 1);
    places.push_back(hidden(number(window.before[axis]) - start, most_first) * number(most_last + 1) +
                     hidden(start + number(overhang), most_last));
  }
  table = b.move_axis(table, 0, spatial);
  Values inputs{b.add(prim::Stored{}, {table}, DType::kInt32, table.shape())};
  inputs.insert(inputs.end(), places.begin(), places.end());
  inputs.push_back(b.iota(shape.back(), rank - 1, rank));
  Shape picture = shape;
  picture[0] = 1;
  return b.add(prim::Gather{.checked = std::vector<bool>(rank - 1), .is_lookup = true}, inputs, DType::kInt32, picture);
}

/// For each pixel and output, the sum of the codes in its window.
Value window_sums(Value codes, const prim::Conv& conv, const Shape& shape) {
  Builder& b = builder_of(codes);
  const int rank = codes.rank();
  Shape grouped = codes.shape();
  grouped.back() = conv.groups;
  grouped.push_back(floor_div(codes.dim(-1), conv.groups));
  const Value pixels = b.squeeze(b.reduce(MapOp::kAdd, b.reshape(widened(codes), grouped), {rank}), {rank});
  const Value sums = b.pool(MapOp::kAdd, pixels, conv.window);
  if (conv.groups == 1) return sums;
  grouped = sums.shape();
  grouped.push_back(floor_div(shape.back(), conv.groups));
  return b.reshape(b.expand(b.unsqueeze(sums, {rank}), grouped), shape);
}

void pad_with_zero_point(CentredCodes& x, prim::Window& window) {
  Builder& b = builder_of(x.codes);
  const auto on_all_axes = [](Shape& pads) {
    Shape all = std::exchange(pads, Shape(pads.size(), 0));
    all.insert(all.begin(), 0);
    all.emplace_back(0);
    return all;
  };
  const Shape before = on_all_axes(window.before);
  x.codes = b.pad(x.codes, before, on_all_axes(window.after), b.cast(x.zero_point, x.codes.dtype()));
}

}  // namespace

Value centred_product(const Node& product, CentredCodes x, const CentredCodes& weight, bool may_copy_x,
                      const CodeSums& code_sums) {
  Builder& b = builder_of(x.codes);
  const int rank = x.codes.rank();
  Primitive primitive = product.primitive;
  auto* conv = std::get_if<prim::Conv>(&primitive);
  if (conv != nullptr && x.zero_point && border_kinds(conv->window) != 1 &&
      (may_copy_x || (border_kinds(conv->window) * product.shape.back()).range().high > kMostTableEntries))
    pad_with_zero_point(x, conv->window);
  Value sums = code_sums(primitive, x.codes, weight.codes);
  if (weight.zero_point) {
    sums = sums - (conv != nullptr ? window_sums(x.codes, *conv, product.shape) * as_channels(weight.zero_point, rank)
                                   : b.reduce(MapOp::kAdd, widened(x.codes), {rank - 1}) * weight.zero_point);
  }
  if (!x.zero_point) return sums;
  if (conv == nullptr) return sums - x.zero_point * b.reduce(MapOp::kAdd, centred(weight), {weight.codes.rank() - 2});
  // A constant zero point goes into the table.
  if (x.zero_point->is_constant)
    return sums - visible_weights(x.codes, centred(weight) * x.zero_point, conv->window, product.shape);
  return sums - x.zero_point * visible_weights(x.codes, centred(weight), conv->window, product.shape);
}

}  // namespace steppe
