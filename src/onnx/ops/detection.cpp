// Operators on boxes.
#include <limits>

#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

constexpr std::int64_t kMaxSamples = 1 << 12;

/// The two halves of the last axis, which must have 4 elements.
std::pair<Value, Value> pairs_of(Builder& b, Value boxes) {
  const int last = boxes.rank() - 1;
  b.require_equal(boxes.dim(last), 4, "a box has {} numbers, but must have {}.");
  const Value exact = b.cast(require_float(boxes), DType::kFloat32);
  return {b.slice(exact, last, 0, 2), b.slice(exact, last, 2, 2)};
}

Value lower_non_max_suppression(Builder& b, OnnxNode& node) {
  auto [first, second] = pairs_of(b, node.input(0, 3, 3));
  const Value scores = require_float(node.input(1, 3, 3));
  b.require_equal(first.dim(0), scores.dim(0), "the boxes are of {} images, but the scores of {}.");
  b.require_equal(first.dim(1), scores.dim(2), "there are {} boxes, but scores for {}.");
  if (node.flag("center_point_box")) std::tie(first, second) = std::pair(first - second / 2, first + second / 2);
  const Value corners = b.concat({b.min(first, second), b.max(first, second)}, 2);
  const auto given = [&](int index, std::string_view what) {
    const Value input = node.optional_input(index);
    return input && input.size() != 0 ? as_scalar(b, input, what) : Value();
  };
  const Value most = given(2, "max_output_boxes_per_class");
  const Value overlap = given(3, "iou_threshold");
  const Value floor = given(4, "score_threshold");
  const Value eligible =
      floor ? b.less(b.cast(floor, scores.dtype()), scores) : b.expand(b.scalar(DType::kBool, 1), scores.shape());
  // A NaN would come first, and end the list. And a GPU's sort spends little on minus infinity.
  const Value ranks =
      floor ? b.select(eligible, scores, like(b, scores, -std::numeric_limits<double>::infinity())) : scores;
  return b.suppress(b.sort(ranks, 2, scores.dim(2), /*descending=*/true), eligible, corners,
                    overlap ? b.cast(overlap, DType::kFloat32) : b.scalar(DType::kFloat32, 0),
                    most ? max(host_integer(b, most, "max_output_boxes_per_class"), 0) : 0);
}

Value lower_roi_align(Builder& b, OnnxNode& node) {
  const Value x = require_float(node.input(0, 4, 4));
  const auto [start, end] = pairs_of(b, node.input(1, 2, 2));
  const Dim& count = start.dim(0);
  const Value images = b.take(b.iota(x.dim(0)), 0, along(b, node.input(2), 0, 1, count, "batch_indices"), true);
  b.require(either(less(0, x.dim(0) * x.dim(2) * x.dim(3)), equal(count, 0)), "the input has no pixels to sample.");
  const bool is_centred = node.opset() >= 16 && node.choice("coordinate_transformation_mode",
                                                            {"half_pixel", "output_half_pixel"}) == "half_pixel";
  const double scale = node.real("spatial_scale", 1);
  const Value corner = start * scale - (is_centred ? 0.5 : 0);
  const Value sides = (end * scale - (is_centred ? 0.5 : 0)) - corner;
  const Value boxes = b.concat({corner, is_centred ? sides : b.max(sides, like(b, sides, 1))}, 1);

  const std::int64_t samples = node.integer("sampling_ratio", 0);
  if (samples < 0 || samples > kMaxSamples)
    invalid("sampling_ratio is {}, but must be from 0 to {}.", samples, kMaxSamples);
  const Integers bins{node.integer("output_height", 1), node.integer("output_width", 1)};
  if (std::min(bins[0], bins[1]) < 1 || std::max(bins[0], bins[1]) > kMaxSamples)
    invalid("the output has {} by {} bins, but each must be from 1 to {}.", bins[0], bins[1], kMaxSamples);
  const prim::RoiAlign align{static_cast<int>(samples), node.choice("mode", {"avg", "max"}) == "max"};
  const Value pooled = b.add(align, {b.cast(b.move_axis(x, 1, 3), DType::kFloat32), boxes, images}, DType::kFloat32,
                             {count, bins[0], bins[1], x.dim(1)});
  return b.cast(b.move_axis(pooled, 3, 1), x.dtype());
}

}  // namespace

Operators detection_operators() {
  return {
      {"NonMaxSuppression", 10, lower_non_max_suppression},
      {"RoiAlign", 10, lower_roi_align, "Computes in float32."},
  };
}

}  // namespace steppe::onnx
