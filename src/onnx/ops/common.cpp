#include "onnx/ops/common.h"

#include <set>

namespace steppe::onnx {

Value saturated(Builder& b, Value x, DType dtype) {
  const auto limit = [&](Bits bits) { return b.cast(b.known(dtype, {}, {bits}), x.dtype()); };
  return b.cast(clamp(b, x, limit(lowest(dtype)), limit(highest(dtype))), dtype);
}

Value require_float(Value x) {
  if (!is_float(x.dtype())) invalid("the input is {}, but must be of a floating-point type.", name_of(x.dtype()));
  return x;
}

Value require_integer(Value x, std::string_view what) {
  if (!is_integer(x.dtype())) invalid("{} must be of an integer type, not {}.", what, name_of(x.dtype()));
  return x;
}

Value as_scalar(Builder& b, Value x, std::string_view what) {
  b.require(equal(x.size(), 1), fmt::format("{} has {{}} elements, but must have one.", what), {x.size()});
  return b.squeeze(x, axis_range(0, x.rank()));
}

Exprs host_integers(Builder& b, Value x, std::string_view purpose) {
  return x.size() == 0 ? Exprs() : b.elements(require_integer(x, purpose), purpose);
}

Expr host_integer(Builder& b, Value x, std::string_view purpose) {
  return host_integers(b, as_scalar(b, x, purpose), purpose).front();
}

Shape host_shape(Builder& b, Value x, std::string_view purpose) {
  Shape shape = host_integers(b, x, purpose);
  for (Dim& dim : shape) {
    b.require(less_equal(0, dim), fmt::format("{} must not be negative, but one is {{}}.", purpose), {dim});
    dim = assume_at_least(dim, 0);
  }
  return shape;
}

std::optional<Exprs> attribute_or_input(Builder& b, OnnxNode& node, std::string_view name, int index, int since) {
  if (node.opset() < since) {
    if (!node.has(name)) return std::nullopt;
    const Integers values = node.integers(name);
    return Exprs(values.begin(), values.end());
  }
  const Value input = node.optional_input(index);
  return input ? std::optional(host_integers(b, input, fmt::format("the {}", name))) : std::nullopt;
}

Axes pin_axes(Builder& b, const Exprs& values, int rank) {
  Integers axes;
  for (const Expr& value : values) axes.push_back(b.pin(value, "the axes"));
  return resolve_axes(axes, rank);
}

Axes pin_axis_set(Builder& b, const Exprs& values, int rank) {
  std::set<int> axes;
  for (const Expr& value : values) axes.insert(pin_axes(b, {value}, rank).front());
  return {axes.begin(), axes.end()};
}

void require_length(std::size_t length, std::size_t needed, std::string_view what) {
  if (length != needed) invalid("{} has {} entries, but needs {}.", what, length, needed);
}

bool handles_irregular_shapes(Builder& b, const OnnxNode& node, const Expr& is_irregular) {
  if (is_irregular.is_constant()) return is_irregular != 0;
  if (!node.assumes_regular_shapes()) return true;
  b.add(prim::Check{.condition = negated(is_irregular), .message = "the shapes are irregular", .is_assumption = true},
        {}, DType::kBool, {});
  return false;
}

Shape joined(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

Value split_axis(Builder& b, Value x, int axis, const Shape& parts) {
  Shape proven = x.shape();
  proven[axis] = product(parts);
  b.require(equal(x.dim(axis), proven[axis]), "axis {} has extent {}, which does not split evenly: the parts hold {}.",
            {axis, x.dim(axis), proven[axis]});
  return b.reshape(b.relabel(x, proven), joined(joined(extents(x, 0, axis), parts), extents(x, axis + 1, x.rank())));
}

Value merge_axes(Builder& b, Value x, int first, int end) {
  return b.reshape(x,
                   joined(joined(extents(x, 0, first), {product(extents(x, first, end))}), extents(x, end, x.rank())));
}

Value along(Builder& b, Value x, int axis, int rank, const Dim& extent, std::string_view what) {
  Shape shape(rank, 1);
  shape[axis] = b.require_equal(x.size(), extent, fmt::format("{} has {{}} elements, but needs {{}}.", what));
  return b.reshape(x, shape);
}

Value fit(Builder& b, Value x, const Shape& shape) {
  if (x.rank() > shape.size()) invalid("{} cannot be broadcast to {}.", describe(x), to_string(shape));
  x = b.unsqueeze(x, axis_range(0, static_cast<int>(shape.size()) - x.rank()));
  Shape own = shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (x.dim(axis) == 1) own[axis] = 1;
  }
  return b.expand(x, own);
}

Value repeat_elements(Builder& b, Value x, const Shape& times) {
  Shape spaced;
  Shape repeated;
  Shape merged;
  for (int axis = 0; axis < x.rank(); ++axis) {
    spaced.push_back(x.dim(axis));
    repeated.push_back(x.dim(axis));
    merged.push_back(x.dim(axis) * times[axis]);
    if (times[axis] == 1) continue;
    spaced.emplace_back(1);
    repeated.push_back(times[axis]);
  }
  return b.reshape(b.expand(b.reshape(x, spaced), repeated), merged);
}

Value reversed(Builder& b, Value x, int axis) { return b.slice(x, axis, x.dim(axis) - 1, x.dim(axis), -1); }

Values coordinates(Builder& b, const Shape& shape) {
  const int rank = static_cast<int>(shape.size());
  Values all;
  for (int axis = 0; axis < rank; ++axis) all.push_back(b.iota(shape[axis], axis, rank));
  return all;
}

Value gather_checking(Builder& b, Value x, const Values& indices, int axis) {
  std::vector<bool> checked(indices.size());
  checked[axis] = true;
  return b.gather(x, indices, std::move(checked));
}

Value checked_counts(Builder& b, Value x, const Dim& most) {
  x = b.cast(x, DType::kInt64);
  const Value places = b.select(b.less(x, b.scalar(0)), b.scalar(most + 1), x);
  return b.stored(b.take(b.iota(most + 1), 0, places, /*checked=*/true));
}

Value floor_remainder(Builder& b, Value x, Value divisor) {
  const Value rest = b.map(MapOp::kRem, {x, divisor});
  const Value zero = like(b, x, 0);
  const Value signs_differ = b.select(b.less(divisor, zero), b.less(zero, rest), b.less(rest, zero));
  return b.select(signs_differ, rest + divisor, rest);
}

Value power(Builder& b, Value x, double exponent) {
  if (exponent == 1) return x;
  if (exponent == 2) return x * x;
  if (exponent == 3) return x * x * x;
  if (is_float(x.dtype())) {
    if (exponent == -1) return 1 / x;
    if (exponent == 0.5) return unary(b, MapOp::kSqrt, x);
    if (exponent == -0.5) return 1 / unary(b, MapOp::kSqrt, x);
  }
  return b.map(MapOp::kPow, {x, like(b, x, exponent)});
}

Value cubic_weight(Builder& b, Value distance, double a) {
  const Value near = (distance * (a + 2) - (a + 3)) * distance * distance + 1;
  const Value far = ((distance * a - 5 * a) * distance + 8 * a) * distance - 4 * a;
  const Value outer = b.select(b.less(distance, like(b, distance, 2)), far, like(b, distance, 0));
  return b.select(b.less_equal(distance, like(b, distance, 1)), near, outer);
}

Value mean(Builder& b, Value x, const Axes& axes) {
  Dim count = 1;
  for (const int axis : axes) count = count * x.dim(axis);
  return sum(b, x, axes) / number(b, count, x.dtype());
}

Value place_of_extreme(Builder& b, MapOp op, Value x, int axis, bool last) {
  // The comparison must see the very bits that the reduction saw.
  x = b.stored(x);
  Value is_extreme = b.equal(x, b.reduce(op, x, {axis}));
  if (is_float(x.dtype())) is_extreme = b.map(MapOp::kOr, {is_extreme, unary(b, MapOp::kNot, b.equal(x, x))});
  const Value places = b.select(is_extreme, b.iota(x.dim(axis), axis, x.rank()), b.scalar(last ? 0 : x.dim(axis) - 1));
  return b.reduce(last ? MapOp::kMax : MapOp::kMin, places, {axis});
}

// Half precision loses long sums, so widen first. Subtracting the peak keeps exp() finite.
Value softmax(Builder& b, Value x, const Axes& axes) {
  const Value wide = widened(b, x);
  const Value weights = unary(b, MapOp::kExp, wide - b.reduce(MapOp::kMax, wide, axes));
  return b.cast(weights / sum(b, weights, axes), x.dtype());
}

Value log_of_sum_of_exp(Builder& b, Value x, const Axes& axes) {
  const Value zero = like(b, x, 0);
  const Value is_zero = b.equal(x, zero);
  const Value ones = sum(b, b.cast(is_zero, x.dtype()), axes);
  const Value rest = sum(b, b.select(is_zero, zero, unary(b, MapOp::kExp, x)), axes);
  return b.select(b.equal(ones, zero), unary(b, MapOp::kLog, rest), unary(b, MapOp::kLog1p, ones - 1 + rest));
}

Value log_softmax(Builder& b, Value x, const Axes& axes) {
  const Value wide = widened(b, x);
  const Value shifted = wide - b.reduce(MapOp::kMax, wide, axes);
  return b.cast(shifted - log_of_sum_of_exp(b, shifted, axes), x.dtype());
}

}  // namespace steppe::onnx
