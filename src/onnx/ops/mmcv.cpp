// OpenMMLab's operators, as MMCV and MMDeploy export them.
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

/// Each region starts with the number of its image.
Value lower_mmcv_roi_align(Builder& b, OnnxNode& node) {
  node.choice("mode", {"avg"});  // Its maximum is of interpolated samples, and ONNX's of weighted pixels.
  const Value regions = node.input(1, 2, 2);
  b.require_equal(regions.dim(1), 5, "a region has {} numbers, but must have {}.");
  const Value images = b.cast(b.squeeze(b.slice(regions, 1, 0, 1), {1}), DType::kInt64);
  const std::string origin = node.flag("aligned", true) ? "half_pixel" : "output_half_pixel";
  return node.delegate(b, "RoiAlign", {node.input(0), b.slice(regions, 1, 1, 4), images},
                       {{"coordinate_transformation_mode", origin}})[0];
}

Value lower_mmcv_nms(Builder& b, OnnxNode& node) {
  if (node.input(0).rank() != 2) unsupported("only the form with boxes [n, 4] and scores [n] is supported.");
  const Value boxes = require_float(node.input(0));
  b.require_equal(boxes.dim(1), 4, "a box has {} numbers, but must have {}.");
  const Value far = b.slice(boxes, 1, 2, 2) + static_cast<double>(node.integer("offset", 0));
  const Values inputs{b.unsqueeze(b.concat({b.slice(boxes, 1, 0, 2), far}, 1), {0}),
                      b.unsqueeze(node.input(1, 1, 1), {0, 1}), b.scalar(boxes.dim(0)),
                      b.scalar(DType::kFloat32, node.real("iou_threshold"))};
  return b.squeeze(b.slice(node.call(b, "NonMaxSuppression", inputs)[0], 1, 2, 1), {1});
}

std::string numbered_mode(OnnxNode& node, std::string_view name, const std::vector<std::string>& modes) {
  const std::int64_t number = node.integer(name, 0);
  if (number < 0 || number >= std::ssize(modes))
    invalid("{} is {}, but must be from 0 to {}.", name, number, modes.size() - 1);
  return modes[number];
}

Value lower_grid_sampler(Builder& b, OnnxNode& node) {
  const OnnxNode::Settings settings{
      {"mode", numbered_mode(node, "interpolation_mode", {"linear", "nearest", "cubic"})},
      {"padding_mode", numbered_mode(node, "padding_mode", {"zeros", "border", "reflection"})}};
  return node.delegate(b, "GridSample", {node.input(0), node.input(1)}, settings)[0];
}

Value deform_conv_2d(Builder& b, OnnxNode& node, Value weight, Value bias, Value mask) {
  for (const std::string_view name : {"bias", "im2col_step"}) node.ignore(name);
  // MMDeploy lists each axis's padding twice.
  const Integers padding = node.integers("padding", Integers(2));
  if (padding.size() != 4) require_length(padding.size(), 2, "padding");
  const Integers pads = padding.size() == 2 ? Integers{padding[0], padding[1], padding[0], padding[1]}
                                            : Integers{padding[0], padding[2], padding[1], padding[3]};
  const OnnxNode::Settings settings{{"strides", node.integers("stride", Integers(2, 1))},
                                    {"dilations", node.integers("dilation", Integers(2, 1))},
                                    {"pads", pads},
                                    {"group", node.integer("groups", 1)},
                                    {"offset_group", node.integer("deform_groups", 1)}};
  return node.call(b, "DeformConv", {node.input(0, 4, 4), weight, node.input(1), bias, mask}, settings)[0];
}

Value lower_mmcv_deform_conv(Builder& b, OnnxNode& node) { return deform_conv_2d(b, node, node.input(2), {}, {}); }

Value lower_modulated_deform_conv(Builder& b, OnnxNode& node) {
  return deform_conv_2d(b, node, node.input(3), node.optional_input(4), node.input(2));
}

/// Deformable DETR's attention: a weighted sum of bilinear samples from the levels of a pyramid, which lie one after
/// another in the values [batch, pixels, heads, channels].
Value lower_deformable_attention(Builder& b, OnnxNode& node) {
  node.ignore("im2col_step");
  const Value values = require_float(node.input(0, 4, 4));
  const Value locations = widened(b, require_float(node.input(3, 6, 6)));
  const Dim& levels = locations.dim(3);
  b.require_equal(locations.dim(5), 2, "a location has {} coordinates, but must have {}.");
  // [batch, queries, heads, channels, levels, points].
  const Shape shape{values.dim(0), locations.dim(1), values.dim(2), 1, levels, locations.dim(4)};
  const auto for_each_sample = [&](Value x) { return b.expand(b.unsqueeze(x, {3}), shape); };
  const auto for_each_level = [&](Value x, std::string_view what) {
    return along(b, b.cast(require_integer(x, what), DType::kInt64), 4, 6, levels, what);
  };
  const Value sizes = node.input(1, 2, 2);
  b.require_equal(sizes.dim(1), 2, "a level's shape has {} numbers, but must have {}.");

  struct Neighbour {
    Value index;
    Value weight;  ///< Zero outside the level.
  };
  const auto neighbours = [&](int coordinate, Value extent) {
    const Value unit = for_each_sample(b.squeeze(b.slice(locations, 5, coordinate, 1), {5}));
    const Value place = unit * b.cast(extent, unit.dtype()) - 0.5;
    std::vector<Neighbour> both_sides;
    for (const int offset : {0, 1}) {
      const Value pixel = unary(b, MapOp::kFloor, place) + offset;
      const Value index = b.cast(pixel, DType::kInt64);
      const Value inside = clamp(b, index, b.scalar(0), extent - 1);
      both_sides.push_back(
          {inside, b.select(b.equal(inside, index), 1 - unary(b, MapOp::kAbs, place - pixel), like(b, place, 0))});
    }
    return both_sides;
  };
  const Value height = for_each_level(b.slice(sizes, 1, 0, 1), "the levels' heights");
  const Value width = for_each_level(b.slice(sizes, 1, 1, 1), "the levels' widths");
  const Value start = for_each_level(node.input(2), "the levels' starts");
  Values at{b.iota(values.dim(0), 0, 6), {}, b.iota(values.dim(2), 2, 6), b.iota(values.dim(3), 3, 6)};
  Value samples = like(b, locations, 0);
  for (const Neighbour& row : neighbours(1, height)) {
    for (const Neighbour& column : neighbours(0, width)) {
      at[1] = start + row.index * width + column.index;
      samples = samples + b.cast(gather_checking(b, values, at, 1), locations.dtype()) * (row.weight * column.weight);
    }
  }
  const Value weights = for_each_sample(b.cast(node.input(4, 5, 5), locations.dtype()));
  const Value sums =
      b.reduce(MapOp::kAdd, samples * weights, {4, 5}, /*windowed=*/levels.is_constant() && shape[5].is_constant());
  return b.cast(merge_axes(b, sums, 2, 6), values.dtype());
}

}  // namespace

Operators mmcv_operators() {
  return {
      {"mmcv.MMCVDeformConv2d", 1, lower_mmcv_deform_conv},
      {"mmcv.MMCVModulatedDeformConv2d", 1, lower_modulated_deform_conv},
      {"mmcv.MMCVRoiAlign", 1, lower_mmcv_roi_align, "Only the mode avg."},
      {"mmcv.NonMaxSuppression", 1, lower_mmcv_nms, "Only the form for one image and class."},
      {"mmcv.grid_sampler", 1, lower_grid_sampler},
      {"mmdeploy.MMCVDeformConv2d", 1, lower_mmcv_deform_conv},
      {"mmdeploy.MMCVModulatedDeformConv2d", 1, lower_modulated_deform_conv},
      {"mmdeploy.MMCVMultiScaleDeformableAttention", 1, lower_deformable_attention},
      {"mmdeploy.MMCVRoiAlign", 1, lower_mmcv_roi_align, "Only the mode avg."},
      {"mmdeploy.grid_sampler", 1, lower_grid_sampler},
  };
}

}  // namespace steppe::onnx
