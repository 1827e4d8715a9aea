// Reductions over sliding windows.
#include <algorithm>

#include "onnx/ops/window.h"

namespace steppe::onnx {
namespace {

struct Pool {
  Value x;              ///< With its channels last.
  prim::Window window;  ///< Its padding covers the overhang of the last window.
  Shape declared_after;
};

/// ONNX Runtime's count of windows rounds towards zero. So an input that falls short of the window by less than a
/// stride gives one window, which overhangs it by this much.
Dim overhang_of_short_input(Builder& b, const OnnxNode& node, const Dim& extent, const prim::Window& window, int axis) {
  const std::int64_t span = span_of(window, axis);
  const std::int64_t most = std::min(window.strides[axis], span) - 1;
  if (most == 0) return 0;
  const Expr missing = span - (window.before[axis] + extent + window.after[axis]);
  const Expr is_short = both(less(0, missing), less_equal(missing, most));
  return handles_irregular_shapes(b, node, is_short) ? select(is_short, min(max(missing, 0), most), 0) : 0;
}

Pool read_pool(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 3);
  prim::Window window = window_over(node, x, node.integers("kernel_shape"));
  Shape declared_after = window.after;
  const bool pads_to_fit = auto_pad_of(node) == AutoPad::kSameUpper || auto_pad_of(node) == AutoPad::kSameLower;
  const bool rounds_up = node.flag("ceil_mode") && !pads_to_fit;
  for (int axis = 0; !rounds_up && !pads_to_fit && axis < window.taps.size(); ++axis) {
    window.after[axis] = window.after[axis] + overhang_of_short_input(b, node, x.dim(axis + 2), window, axis);
    // Before opset 19, ONNX Runtime's `count_include_pad` counts that overhang too.
    if (node.opset() < 19) declared_after[axis] = window.after[axis];
  }
  for (int axis = 0; rounds_up && axis < window.taps.size(); ++axis) {
    // Rounding up adds a window only if that starts before the input's end.
    const std::int64_t stride = window.strides[axis];
    const std::int64_t span = span_of(window, axis);
    window.after[axis] = min(declared_after[axis] + stride - 1, span - 1);
    const Dim& extent = x.dim(axis + 2);
    const Dim used = (b.window_count(extent, window, axis) - 1) * stride + span - window.before[axis] - extent;
    if (used.is_constant()) window.after[axis] = max(used, 0);
  }
  return {channels_last(b, x), window, declared_after};
}

/// The coordinate in the input of each window's first tap along a spatial axis.
Value window_starts(Builder& b, const Pool& pool, int axis) {
  const Value places = b.iota(b.window_count(pool.x.dim(axis + 1), pool.window, axis), axis + 1, pool.x.rank());
  return places * b.scalar(pool.window.strides[axis]) - b.scalar(pool.window.before[axis]);
}

/// How many taps of each window count towards its average.
Value counted_taps(Builder& b, const Pool& pool, bool count_pads) {
  const prim::Window& window = pool.window;
  Value total = b.scalar(1);
  for (int axis = 0; axis < window.taps.size(); ++axis) {
    const Dim counted_after = count_pads ? pool.declared_after[axis] : 0;
    const Value starts = window_starts(b, pool, axis);
    const auto taps_within = [&](Value distance) {
      const Value dilation = b.scalar(window.dilations[axis]);
      return (b.max(distance, b.scalar(0)) + (dilation - 1)) / dilation;
    };
    Value count = b.scalar(window.taps[axis]);
    if (less_equal(window.after[axis], counted_after) != 1) {
      count = b.min(count, taps_within(b.scalar(pool.x.dim(axis + 1) + counted_after) - starts));
    }
    if (!count_pads && window.before[axis] != 0) count = count - taps_within(-starts);
    total = total * b.max(count, b.scalar(1));
  }
  return total;
}

Value lower_average_pool(Builder& b, OnnxNode& node) {
  const Pool pool = read_pool(b, node);
  const Value sums = b.pool(MapOp::kAdd, widened(b, require_float(pool.x)), pool.window);
  const Value counts = b.cast(counted_taps(b, pool, node.flag("count_include_pad")), sums.dtype());
  return channels_first(b, b.cast(sums / counts, pool.x.dtype()));
}

/// The flat index in the input of the first tap of each window that holds its peak.
Value peak_indices(Builder& b, const Pool& pool, bool column_major) {
  const Value x = b.stored(pool.x);
  const int rank = x.rank() - 2;
  const Values at = coordinates(b, x.shape());
  Value place = b.scalar(0);
  for (int axis = 1; axis <= rank; ++axis) place = place * b.scalar(x.dim(axis)) + at[axis];
  const Dim area = product(extents(x, 1, rank + 1));
  const Value taps = b.unfold(x, pool.window, b.known(x.dtype(), {}, {lowest(x.dtype())}));
  const Axes tap_axes = axis_range(x.rank(), taps.rank());
  const Value peaks = b.unsqueeze(b.pool(MapOp::kMax, x, pool.window), tap_axes);
  const Value is_peak = b.map(MapOp::kOr, {b.equal(taps, peaks), unary(b, MapOp::kNot, b.equal(taps, taps))});
  const Value candidates = b.select(is_peak, b.unfold(place, pool.window, b.scalar(area)), b.scalar(area));
  Value found = b.squeeze(b.reduce(MapOp::kMin, candidates, tap_axes, /*windowed=*/true), tap_axes);
  if (column_major) {
    Value rest = std::exchange(found, b.scalar(0));
    for (int axis = rank; axis >= 1; --axis) {
      const Value extent = b.scalar(x.dim(axis));
      found = found * extent + b.map(MapOp::kRem, {rest, extent});
      rest = rest / extent;
    }
  }
  return (at.front() * b.scalar(x.dim(-1)) + at.back()) * b.scalar(area) + found;
}

Values lower_max_pool(Builder& b, OnnxNode& node) {
  const Pool pool = read_pool(b, node);
  const bool column_major = node.flag("storage_order");
  return {channels_first(b, b.pool(MapOp::kMax, pool.x, pool.window)),
          node.wants(1) ? channels_first(b, peak_indices(b, pool, column_major)) : Value()};
}

/// The norm of order `p`, where `total` adds up the powers.
template <class Total>
Value lp_norm(Builder& b, OnnxNode& node, Value x, const Total& total) {
  const double p = node.real("p", 2);
  const Value powers = power(b, unary(b, MapOp::kAbs, widened(b, require_float(x))), p);
  return b.cast(power(b, total(powers), 1 / p), x.dtype());
}

Value lower_lp_pool(Builder& b, OnnxNode& node) {
  const Pool pool = read_pool(b, node);
  return channels_first(b, lp_norm(b, node, pool.x, [&](Value x) { return b.pool(MapOp::kAdd, x, pool.window); }));
}

/// Each pixel sums, over the taps, the one window that has that tap on it, if any does.
Value lower_col2im(Builder& b, OnnxNode& node) {
  const Value columns = node.input(0, 3, 3);
  const Shape image = host_shape(b, node.input(1), "the image's shape");
  const int rank = static_cast<int>(image.size());
  const Integers block = b.pin_elements(require_integer(node.input(2), "the block's shape"), "the block's shape");
  const prim::Window window = explicit_window(node, block, rank);
  const Shape taps(block.begin(), block.end());
  Shape counts;
  for (int axis = 0; axis < rank; ++axis) counts.push_back(b.window_count(image[axis], window, axis));
  const Dim channels = floor_div(columns.dim(1), product(taps));
  const Value blocks = split_axis(b, split_axis(b, columns, 2, counts), 1, joined({channels}, taps));

  const Values at = coordinates(b, joined(joined({columns.dim(0), channels}, image), taps));
  Values indices = at;
  Value is_hit = b.scalar(DType::kBool, 1);
  for (int axis = 0; axis < rank; ++axis) {
    const Value tap = at[2 + rank + axis];
    const Value stride = b.scalar(window.strides[axis]);
    const Value start = at[2 + axis] + b.scalar(window.before[axis]) - tap * b.scalar(window.dilations[axis]);
    const Value nearest = clamp(b, start / stride, b.scalar(0), b.scalar(counts[axis] - 1));
    is_hit = b.map(MapOp::kAnd, {is_hit, b.equal(nearest * stride, start)});
    indices[2 + axis] = tap;
    indices[2 + rank + axis] = nearest;
  }
  const Value terms = widened(b, gather_inside(b, blocks, indices));
  const Axes tap_axes = axis_range(2 + rank, terms.rank());
  const Value sums = b.reduce(MapOp::kAdd, b.select(is_hit, terms, like(b, terms, 0)), tap_axes, /*windowed=*/true);
  return b.cast(b.squeeze(sums, tap_axes), columns.dtype());
}

Axes spatial_axes(OnnxNode& node) { return axis_range(2, node.input(0, 2).rank()); }

Value lower_global_average_pool(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0));
  return b.cast(mean(b, widened(b, x), spatial_axes(node)), x.dtype());
}

Value lower_global_max_pool(Builder& b, OnnxNode& node) {
  return b.reduce(MapOp::kMax, node.input(0), spatial_axes(node));
}

Value lower_global_lp_pool(Builder& b, OnnxNode& node) {
  return lp_norm(b, node, node.input(0), [&](Value x) { return sum(b, x, spatial_axes(node)); });
}

}  // namespace

Operators pooling_operators() {
  constexpr const char* kShortInputs =
      "An input may fall short of the window by less than a stride, as in ONNX Runtime.";
  return {
      {"AveragePool", 1, lower_average_pool, kShortInputs}, {"Col2Im", 18, lower_col2im},
      {"GlobalAveragePool", 1, lower_global_average_pool},  {"GlobalLpPool", 1, lower_global_lp_pool},
      {"GlobalMaxPool", 1, lower_global_max_pool},          {"LpPool", 1, lower_lp_pool, kShortInputs},
      {"MaxPool", 1, lower_max_pool, kShortInputs},
  };
}

}  // namespace steppe::onnx
