// Cutting, joining and padding along axes.
#include <algorithm>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

/// Further than any axis reaches, yet small enough for sums not to wrap.
constexpr std::int64_t kFar = std::int64_t{1} << 48;

/// A slice's bound, counted from the front but not yet clamped.
Expr from_front(const Expr& bound, const Dim& extent) {
  // Exporters write the extremes of an int32 for "the end" too. Other large bounds may lie inside a flattened tensor.
  const std::int64_t longest = std::clamp(extent.range().high, Builder::kMaxExtent, kFar);
  if (bound == Builder::kMaxExtent || bound.range().low >= longest) return extent;
  if (bound == -Builder::kMaxExtent || bound == -Builder::kMaxExtent - 1 || bound.range().high < -longest) return -1;
  const Expr near = bound.has(Origin::kData) && bound.range().low < 0 ? max(min(bound, kFar), -kFar) : bound;
  return select(less(near, 0), near + extent, near);
}

Value slice_axis(Builder& b, Value x, int axis, const Expr& start, const Expr& end, Expr step) {
  b.require(negated(equal(step, 0)), "the step on axis {} is 0, but must not be.", {axis});
  step = max(min(step, kFar), -kFar);
  const Dim& extent = x.dim(axis);
  const Expr backwards = less(step, 0);
  const Expr low = max(from_front(start, extent), 0);
  const Expr high = from_front(end, extent);
  // A bound is left unclamped on the side where the slice is empty anyway, so that equal extents look equal.
  const Expr first = select(backwards, min(low, extent - 1), low);
  const Expr tail = extent - from_front(start, extent);
  const Expr ahead = high == extent && tail.is_constant() ? min(extent, tail) : min(high, extent) - first;
  const Expr span = select(backwards, first - max(high, -1), ahead);
  const Expr stride = assume_at_least(select(backwards, -step, step), 1);
  return b.slice(x, axis, first, max(ceil_div(span, stride), 0), step);
}

Value lower_slice(Builder& b, OnnxNode& node) {
  Value x = node.input(0);
  const auto starts = attribute_or_input(b, node, "starts", 1, 10);
  const auto ends = attribute_or_input(b, node, "ends", 2, 10);
  if (!starts || !ends) invalid("the starts or the ends are missing, but are needed.");
  const Axes leading = axis_range(0, static_cast<int>(starts->size()));
  const Exprs named = attribute_or_input(b, node, "axes", 3, 10).value_or(Exprs(leading.begin(), leading.end()));
  const Exprs steps = attribute_or_input(b, node, "steps", 4, 10).value_or(Exprs(starts->size(), 1));
  require_length(ends->size(), starts->size(), "ends");
  require_length(named.size(), starts->size(), "axes");
  require_length(steps.size(), starts->size(), "steps");
  const Axes axes = pin_axes(b, named, x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) x = slice_axis(b, x, axes[i], (*starts)[i], (*ends)[i], steps[i]);
  return x;
}

Values lower_split(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const int axis = node.axis("axis", x.rank(), 0);
  const Dim& extent = x.dim(axis);
  const int count = node.output_count();
  if (node.integer("num_outputs", count) != count) {
    invalid("num_outputs is {}, but the node has {} outputs.", node.integer("num_outputs"), count);
  }
  Exprs sizes = attribute_or_input(b, node, "split", 1, 13).value_or(Exprs());
  if (sizes.empty()) {
    sizes.assign(count, ceil_div(extent, count));
    // Since opset 18, the last part may be shorter.
    if (node.opset() >= 18) sizes.back() = extent - sizes.front() * (count - 1);
  }
  require_length(sizes.size(), count, "split");
  Exprs starts{0};
  for (const Expr& size : sizes) {
    b.require(both(less_equal(0, size), less_equal(size, extent)), "an axis of extent {} has no part of extent {}.",
              {extent, size});
    starts.push_back(starts.back() + size);
  }
  b.require_equal(starts.back(), extent, "the parts add up to {}, but the axis has extent {}.");
  Values parts;
  for (int i = 0; i < count; ++i) parts.push_back(b.slice(x, axis, starts[i], sizes[i]));
  return parts;
}

/// Whether the extents off `axis` differ.
Expr differ_across(const Shape& a, const Shape& b, int axis) {
  Expr differ = 0;
  for (int other = 0; other < a.size(); ++other) {
    if (other != axis) differ = either(differ, negated(equal(a[other], b[other])));
  }
  return differ;
}

/// The shape of the first part that is not empty along `axis`, or else of the first.
Shape shape_of_filled_part(const Values& parts, int axis) {
  const auto filled = std::ranges::find_if(parts, [&](Value part) { return less(0, part.dim(axis)) == 1; });
  if (filled != parts.end()) return filled->shape();
  Shape shape = parts[0].shape();
  for (auto part = parts.rbegin(); part != parts.rend(); ++part) {
    for (int other = 0; other < shape.size(); ++other) {
      shape[other] = select(less(0, part->dim(axis)), part->dim(other), shape[other]);
    }
  }
  return shape;
}

/// ONNX Runtime ignores the other extents of a part that is empty along `axis`, such as a cache before its first use.
/// This gives such a placeholder the extents of the rest.
void fit_placeholders(Builder& b, const OnnxNode& node, Values& parts, int axis) {
  if (std::ranges::any_of(parts, [&](Value part) { return part.rank() != parts[0].rank(); })) return;
  Expr differ = 0;
  for (const Value part : parts) differ = either(differ, differ_across(part.shape(), parts[0].shape(), axis));
  if (differ == 0) return;
  Expr has_empty = 0;
  for (const Value part : parts) has_empty = either(has_empty, equal(part.dim(axis), 0));
  if (has_empty == 0) return;
  // Where regular shapes are impossible, or would force an extent of 0 on the result, they are not worth assuming.
  const bool is_expected = differ == 1 || std::ranges::any_of(parts, [](Value part) { return part.size() == 0; });
  if (!is_expected && !handles_irregular_shapes(b, node, both(has_empty, differ))) return;

  const Shape common = shape_of_filled_part(parts, axis);
  for (Value& part : parts) {
    Shape own = common;
    own[axis] = part.dim(axis);
    for (int other = 0; other < own.size(); ++other) {
      b.require(either(equal(own[axis], 0), equal(own[other], part.dim(other))),
                "the inputs have extents {} and {} on axis {}, but may differ only on axis {}.",
                {own[other], part.dim(other), other, axis});
    }
    part = part.size() == 0 ? b.known(part.dtype(), own, {0}) : b.relabel(part, own);
  }
}

Value lower_concat(Builder& b, OnnxNode& node) {
  Values parts = node.inputs();
  // PyTorch lets an empty vector join tensors of any rank, and exports it.
  const auto is_empty_vector = [](Value part) { return part.shape() == Shape{0}; };
  if (!std::all_of(parts.begin(), parts.end(), is_empty_vector)) std::erase_if(parts, is_empty_vector);
  const int axis = node.axis("axis", parts[0].rank(), node.opset() < 4 ? std::optional(1) : std::nullopt);
  fit_placeholders(b, node, parts, axis);
  return b.concat(parts, axis);
}

/// The element of an axis of `extent` that stands at `place`, which may lie outside it.
Value source_place(Builder& b, std::string_view mode, Value place, const Dim& extent, const Dim& reach) {
  const Value last = b.scalar(extent - 1);
  if (mode == "edge") return clamp(b, place, b.scalar(0), last);
  if (mode == "wrap") return floor_remainder(b, place, b.scalar(extent));
  Value folded = unary(b, MapOp::kAbs, place);
  if (less(reach, extent) != 1) folded = b.map(MapOp::kRem, {folded, last * 2});
  return last - unary(b, MapOp::kAbs, last - folded);
}

Value pad_from_inside(Builder& b, Value x, std::string_view mode, Shape before, Shape after) {
  // Negative pads crop first, and what is left is what repeats.
  Shape crop_before;
  Shape crop_after;
  for (int axis = 0; axis < x.rank(); ++axis) {
    crop_before.push_back(min(before[axis], 0));
    crop_after.push_back(min(after[axis], 0));
    before[axis] = max(before[axis], 0);
    after[axis] = max(after[axis], 0);
  }
  x = b.pad(x, crop_before, crop_after, like(b, x, 0));
  Values places = coordinates(b, x.shape());
  const Values unchanged = places;
  for (int axis = 0; axis < x.rank(); ++axis) {
    const Dim added = before[axis] + after[axis];
    if (added == 0) continue;
    b.require(either(less(0, x.dim(axis)), equal(added, 0)), "axis {} is empty, so it has nothing to pad with.",
              {axis});
    const Value place = b.iota(x.dim(axis) + added, axis, x.rank()) - b.scalar(before[axis]);
    places[axis] = source_place(b, mode, place, x.dim(axis), max(before[axis], after[axis]));
  }
  return places == unchanged ? x : gather_inside(b, x, places);
}

Value lower_pad(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const auto pads = attribute_or_input(b, node, node.opset() < 2 ? "paddings" : "pads", 1, 11);
  if (!pads) invalid("the pads are missing, but are needed.");
  const auto named = attribute_or_input(b, node, "axes", 3, 18);
  const Axes axes = named ? pin_axes(b, *named, x.rank()) : axis_range(0, x.rank());
  require_length(pads->size(), 2 * axes.size(), "pads");
  Shape before(x.rank());
  Shape after(x.rank());
  for (std::size_t i = 0; i < axes.size(); ++i) {
    before[axes[i]] = (*pads)[i];
    after[axes[i]] = (*pads)[axes.size() + i];
  }
  Value fill = node.opset() < 11 ? like(b, x, node.real("value", 0)) : node.optional_input(2);
  if (!fill || fill.size() == 0) fill = like(b, x, 0);
  const std::string_view mode = node.choice("mode", {"constant", "reflect", "edge", "wrap"});
  if (mode != "constant") return pad_from_inside(b, x, mode, before, after);
  return b.pad(x, before, after, as_scalar(b, fill, "constant_value"));
}

Value lower_center_crop_pad(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Shape shape = host_shape(b, node.input(1), "the extents");
  const Axes axes = node.has("axes") ? resolve_axes(node.integers("axes"), x.rank()) : axis_range(0, x.rank());
  require_length(shape.size(), axes.size(), "the shape");
  Shape before(x.rank());
  Shape after(x.rank());
  Shape result = x.shape();
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Expr growth = shape[i] - x.dim(axes[i]);
    before[axes[i]] = select(less(growth, 0), ceil_div(growth, 2), floor_div(growth, 2));
    after[axes[i]] = growth - before[axes[i]];
    result[axes[i]] = shape[i];
  }
  return b.relabel(b.pad(x, before, after, like(b, x, 0)), result);
}

}  // namespace

Operators slicing_operators() {
  return {
      {"CenterCropPad", 18, lower_center_crop_pad},
      {"Concat", 1, lower_concat,
       "An input that is empty along the axis may have any other extents, as in ONNX Runtime."},
      {"Pad", 1, lower_pad},
      {"Slice", 1, lower_slice},
      {"Split", 1, lower_split},
  };
}

}  // namespace steppe::onnx
