// Reductions over axes.
#include <limits>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

using Reduction = Value (*)(Builder&, Value, const Axes&);

Value drop_unless_kept(Builder& b, OnnxNode& node, Value x, const Axes& axes) {
  return node.flag("keepdims", true) ? x : b.squeeze(x, axes);
}

/// ONNX Runtime and PyTorch reduce a scalar along axis 0 or -1, and give a scalar.
bool is_axis_of_scalar(Value x, std::int64_t axis) { return x.rank() == 0 && (axis == 0 || axis == -1); }

/// The axes became an input in opset `kSince`.
template <Reduction kReduction, int kSince = 18>
Value lower_reduce(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  Exprs named = attribute_or_input(b, node, "axes", 1, kSince).value_or(Exprs());
  if (x.rank() == 0)
    std::erase_if(named, [&](const Expr& axis) { return is_axis_of_scalar(x, b.pin(axis, "the axes")); });
  Axes axes = pin_axis_set(b, named, x.rank());
  if (!node.flag("noop_with_empty_axes") && axes.empty()) axes = axis_range(0, x.rank());
  return drop_unless_kept(b, node, b.cast(kReduction(b, widened(b, x), axes), x.dtype()), axes);
}

Value l1(Builder& b, Value x, const Axes& axes) { return sum(b, unary(b, MapOp::kAbs, x), axes); }
Value sum_square(Builder& b, Value x, const Axes& axes) { return sum(b, x * x, axes); }
Value l2(Builder& b, Value x, const Axes& axes) { return unary(b, MapOp::kSqrt, sum_square(b, as_real(b, x), axes)); }
Value log_sum(Builder& b, Value x, const Axes& axes) { return unary(b, MapOp::kLog, sum(b, as_real(b, x), axes)); }
Value prod(Builder& b, Value x, const Axes& axes) { return b.reduce(MapOp::kMul, x, axes); }

Value greatest(Builder& b, Value x, const Axes& axes) {
  return b.reduce(x.dtype() == DType::kBool ? MapOp::kOr : MapOp::kMax, x, axes);
}

Value least(Builder& b, Value x, const Axes& axes) {
  return b.reduce(x.dtype() == DType::kBool ? MapOp::kAnd : MapOp::kMin, x, axes);
}

/// A sum of narrow integers may not fit their type, though their mean does.
Value average(Builder& b, Value x, const Axes& axes) {
  return mean(b, is_integer(x.dtype()) && size_of(x.dtype()) < 8 ? b.cast(x, DType::kInt64) : x, axes);
}

Value is_finite(Builder& b, Value x) { return b.less(unary(b, MapOp::kAbs, x), like(b, x, kInfinity)); }

Value log_sum_exp(Builder& b, Value x, const Axes& axes) {
  x = as_real(b, x);
  const Value peak = greatest(b, x, axes);
  const Value shift = b.select(is_finite(b, peak), peak, like(b, x, 0));
  return log_sum(b, unary(b, MapOp::kExp, x - shift), axes) + shift;
}

template <MapOp kOp>
Value lower_arg_extreme(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  if (is_axis_of_scalar(x, node.integer("axis", 0))) {
    for (const std::string_view name : {"keepdims", "select_last_index"}) node.ignore(name);
    return b.scalar(0);
  }
  const int axis = node.axis("axis", x.rank(), 0);
  b.require(less(0, x.dim(axis)), "axis {} is empty, but needs an element to point at.", {axis});
  return drop_unless_kept(b, node, place_of_extreme(b, kOp, x, axis, node.flag("select_last_index")), {axis});
}

Value log_add_exp(Builder& b, Value x, Value y) {
  const Value peak = b.max(x, y);
  const Value rest = unary(b, MapOp::kLog1p, unary(b, MapOp::kExp, b.min(x, y) - peak));
  return b.select(is_finite(b, peak), peak + rest, peak);
}

/// An associative operation, on a pair and over axes.
struct Accumulation {
  Value (*pair)(Builder&, Value, Value);
  Reduction total;
  double identity;
};

constexpr Accumulation kSum{[](Builder&, Value x, Value y) { return x + y; }, sum, 0};
constexpr Accumulation kProduct{[](Builder&, Value x, Value y) { return x * y; }, prod, 1};
constexpr Accumulation kLogSumExp{log_add_exp, log_sum_exp, -kInfinity};

/// Running totals along the last axis. Each element reduces its own block up to itself, and takes in the running
/// total of the blocks before it; after `levels` such steps, what is left is one block.
Value totals_by_blocks(Builder& b, const Accumulation& op, Value x, bool exclusive, int levels) {
  constexpr std::int64_t kBlock = 32;
  const int last = x.rank() - 1;
  const Dim& length = x.dim(last);
  const Value identity = like(b, x, op.identity);
  const auto total = [&](Value rows) { return b.squeeze(op.total(b, rows, {last + 1}), {last + 1}); };
  if (levels == 0 || length.range().high <= 2 * kBlock) {
    const Values at = coordinates(b, {length, length});
    const Value counts = exclusive ? b.less(at[1], at[0]) : b.less_equal(at[1], at[0]);
    return total(b.select(counts, b.unsqueeze(x, {last}), identity));
  }
  const Dim count = ceil_div(length, kBlock);
  Shape after(x.rank());
  after[last] = assume_at_least(count * kBlock - length, 0);
  const Value blocks = split_axis(b, b.pad(x, Shape(x.rank()), after, identity), last, {count, kBlock});
  const Value before = b.stored(totals_by_blocks(b, op, b.stored(total(blocks)), /*exclusive=*/true, levels - 1));
  const Value totals = op.pair(b, totals_by_blocks(b, op, blocks, exclusive, 0), b.unsqueeze(before, {last + 1}));
  return b.slice(merge_axes(b, totals, last, last + 2), last, 0, length);
}

template <MapOp kOp>
Value lower_cumulative(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 1);
  const int axis = pin_axes(b, {host_integer(b, node.input(1), "the axis")}, x.rank()).front();
  const int last = x.rank() - 1;
  const auto in_order = [&](Value rows) { return node.flag("reverse") ? reversed(b, rows, last) : rows; };
  const Value rows = in_order(b.move_axis(widened(b, x), axis, last));
  const Value totals = running_totals(b, kOp, rows, node.flag("exclusive"));
  return b.cast(b.move_axis(in_order(totals), last, axis), x.dtype());
}

Value lower_log_cum_sum_exp(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0, 1));
  const int axis = node.axis("axis", x.rank(), 0);
  const Value rows = b.move_axis(widened(b, x), axis, x.rank() - 1);
  const Value totals = totals_by_blocks(b, kLogSumExp, rows, /*exclusive=*/false, /*levels=*/2);
  return b.cast(b.move_axis(totals, x.rank() - 1, axis), x.dtype());
}

}  // namespace

Value running_totals(Builder& b, MapOp op, Value x, bool exclusive) {
  expect(op == MapOp::kAdd || op == MapOp::kMul, "running totals are sums or products");
  return totals_by_blocks(b, op == MapOp::kAdd ? kSum : kProduct, x, exclusive, /*levels=*/2);
}

Operators reduction_operators() {
  return {
      {"ArgMax", 1, lower_arg_extreme<MapOp::kMax>, "NaN wins, as in NumPy."},
      {"ArgMin", 1, lower_arg_extreme<MapOp::kMin>, "NaN wins, as in NumPy."},
      {"CumProd", 26, lower_cumulative<MapOp::kMul>},
      {"CumSum", 11, lower_cumulative<MapOp::kAdd>},
      {"LogCumSumExp", 29, lower_log_cum_sum_exp},
      {"ReduceL1", 1, lower_reduce<l1>},
      {"ReduceL2", 1, lower_reduce<l2>},
      {"ReduceLogSum", 1, lower_reduce<log_sum>},
      {"ReduceLogSumExp", 1, lower_reduce<log_sum_exp>},
      {"ReduceMax", 1, lower_reduce<greatest>},
      {"ReduceMean", 1, lower_reduce<average>},
      {"ReduceMin", 1, lower_reduce<least>},
      {"ReduceProd", 1, lower_reduce<prod>},
      {"ReduceSum", 1, lower_reduce<sum, 13>},
      {"ReduceSumSquare", 1, lower_reduce<sum_square>},
  };
}

}  // namespace steppe::onnx
