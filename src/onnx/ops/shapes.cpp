// Operators that read a shape, or give the same elements another.
#include <algorithm>

#include "ir/stored_order.h"
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

Value lower_shape(Builder& b, OnnxNode& node) {
  const Value x = node.narrow_input(0).tensor;
  const auto bound = [&](std::string_view name, int fallback) {
    const std::int64_t value = node.integer(name, fallback);
    return static_cast<int>(std::clamp<std::int64_t>(value < 0 ? value + x.rank() : value, 0, x.rank()));
  };
  const int start = bound("start", 0);
  return b.list(extents(x, start, std::max(start, bound("end", x.rank()))));
}

Value lower_size(Builder& b, OnnxNode& node) { return b.scalar(node.narrow_input(0).tensor.size()); }

/// Whether an entry of a target shape may be 0 or -1 with their special meanings. One computed from other extents is
/// taken at its word, which keeps shapes simple and differs only where the result would be empty.
bool may_be_placeholder(const Expr& entry) {
  return entry.is_constant() || (entry.range().low < 0 && (entry.has(Origin::kData) || entry.range().low == -1));
}

Value lower_reshape(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  if (node.opset() >= 5) node.input(1);
  Shape shape = attribute_or_input(b, node, "shape", 1, 5).value_or(Exprs());
  const bool zero_copies = !node.flag("allowzero");
  const bool has_open_entry = std::find(shape.begin(), shape.end(), -1) != shape.end();
  Exprs is_open;
  Expr open_count = 0;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const Expr entry = shape[axis];
    const bool special = may_be_placeholder(entry);
    is_open.push_back(special && (entry == -1 || !has_open_entry) ? equal(entry, -1) : 0);
    open_count = open_count + is_open.back();
    if (special && zero_copies && axis < x.rank()) {
      shape[axis] = select(equal(entry, 0), x.dim(axis), entry);
    } else if (special && zero_copies) {
      b.require(negated(equal(entry, 0)), "the 0 at place {} of the shape copies an axis that the input lacks.",
                {axis});
    }
    shape[axis] = select(is_open.back(), 1, shape[axis]);
    b.require(less_equal(0, shape[axis]), "an extent of {} is not possible.", {shape[axis]});
    shape[axis] = assume_at_least(shape[axis], 0);
  }
  b.require(less_equal(open_count, 1), "the shape has {} entries of -1, but may have only one.", {open_count});
  const Dim rest = floor_div(x.size(), product(shape));
  for (int axis = 0; axis < shape.size(); ++axis) shape[axis] = select(is_open[axis], rest, shape[axis]);
  return b.reshape(x, shape);
}

Value lower_flatten(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const std::int64_t named = node.integer("axis", 1);
  const int axis = named == x.rank() ? x.rank() : resolve_axis(named, x.rank());
  return b.reshape(x, {product(extents(x, 0, axis)), product(extents(x, axis, x.rank()))});
}

Value lower_squeeze(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Exprs named = attribute_or_input(b, node, "axes", 1, 13).value_or(Exprs());
  Axes axes = pin_axis_set(b, named, x.rank());
  for (int axis = 0; named.empty() && axis < x.rank(); ++axis) {
    if (b.pin(equal(x.dim(axis), 1), "the axes of extent 1") != 0) axes.push_back(axis);
  }
  return b.squeeze(x, axes);
}

Value lower_unsqueeze(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const auto axes = attribute_or_input(b, node, "axes", 1, 13);
  if (!axes) invalid("the axes are missing, but are needed.");
  return b.unsqueeze(x, pin_axes(b, *axes, x.rank() + static_cast<int>(axes->size())));
}

Value lower_transpose(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Axes all = axis_range(0, x.rank());
  return b.transpose(x, resolve_axes(node.integers("perm", Integers(all.rbegin(), all.rend())), x.rank()));
}

Value lower_expand(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  return b.expand(x, b.broadcast_shapes(x.shape(), host_shape(b, node.input(1), "the extents")));
}

Value lower_tile(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  const Shape repeats = host_shape(b, node.input(1), "the repeats");
  require_length(repeats.size(), x.rank(), "repeats");
  Shape spaced;
  Shape repeated;
  Shape merged;
  for (int axis = 0; axis < x.rank(); ++axis) {
    spaced = joined(spaced, {1, x.dim(axis)});
    repeated = joined(repeated, {repeats[axis], x.dim(axis)});
    merged.push_back(repeats[axis] * x.dim(axis));
  }
  return b.reshape(b.expand(b.reshape(x, spaced), repeated), merged);
}

std::int64_t block_size(OnnxNode& node) {
  const std::int64_t size = node.integer("blocksize");
  if (size < 1 || size > Builder::kMaxExtent) invalid("blocksize is {}, but must be a positive extent.", size);
  return size;
}

// Both shuffles leave the channels innermost, where convolutions want them, unless planes are to become larger planes.

Value lower_depth_to_space(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 4, 4);
  const std::int64_t size = block_size(node);
  const Dim depth = floor_div(x.dim(1), size * size);
  const Value blocks = node.choice("mode", {"DCR", "CRD"}) == "DCR"
                           ? b.transpose(split_axis(b, x, 1, {size, size, depth}), {0, 4, 1, 5, 2, 3})
                           : b.transpose(split_axis(b, x, 1, {depth, size, size}), {0, 4, 2, 5, 3, 1});
  const Dim height = x.dim(2) * size;
  const Dim width = x.dim(3) * size;
  if (!stored_order(x)) return b.reshape(b.move_axis(blocks, 5, 1), {x.dim(0), depth, height, width});
  return b.move_axis(b.reshape(blocks, {x.dim(0), height, width, depth}), 3, 1);
}

Value lower_space_to_depth(Builder& b, OnnxNode& node) {
  const Value x = node.input(0, 4, 4);
  const std::int64_t size = block_size(node);
  const Value columns = split_axis(b, x, 3, {floor_div(x.dim(3), size), size});
  const Value blocks = split_axis(b, columns, 2, {floor_div(x.dim(2), size), size});
  const Axes order = node.choice("mode", {"DCR", "CRD"}) == "DCR" ? Axes{0, 2, 4, 3, 5, 1} : Axes{0, 2, 4, 1, 3, 5};
  return b.move_axis(merge_axes(b, b.transpose(blocks, order), 3, 6), 3, 1);
}

}  // namespace

Operators shape_operators() {
  return {
      {"DepthToSpace", 1, lower_depth_to_space},
      {"Expand", 8, lower_expand},
      {"Flatten", 1, lower_flatten},
      {"Reshape", 1, lower_reshape, "A 0 that was computed from other extents means 0, as with `allowzero`."},
      {"Shape", 1, lower_shape},
      {"Size", 1, lower_size},
      {"SpaceToDepth", 1, lower_space_to_depth},
      {"Squeeze", 1, lower_squeeze, "Without `axes`, which extents are 1 is a guard."},
      {"Tile", 6, lower_tile},
      {"Transpose", 1, lower_transpose},
      {"Unsqueeze", 1, lower_unsqueeze},
  };
}

}  // namespace steppe::onnx
