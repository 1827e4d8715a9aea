// The non-maximum suppressions that detectors are exported with for TensorRT and MMDeploy. Unlike ONNX's, they give the
// best few detections of each image, padded to a fixed number.
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

struct Candidates {
  Value boxes;     ///< float32 [images, boxes, 1 or classes, 4], as corners.
  Value scores;    ///< float32 [images, boxes, classes].
  Value eligible;  ///< Like `scores`.
};

struct SuppressionRule {
  double overlap = 0;
  std::int64_t kept = 0;        ///< For each image.
  std::int64_t considered = 0;  ///< For each class; 0 for all.
  bool ignores_classes = false;
  /// A box includes the pixels at both of its corners.
  bool counts_pixels = false;
};

/// Each is [images, kept], best first, but for the 4 numbers of a box.
struct Detections {
  Value is_found;
  Value places;  ///< Among the boxes.
  Value classes;
  Value boxes;  ///< Zeros where there is none, like the scores.
  Value scores;
};

std::int64_t detection_count(OnnxNode& node, std::string_view name) {
  const std::int64_t count = node.integer(name);
  if (count < 1 || count > Builder::kMaxExtent) invalid("{} is {}, but must be a positive extent.", name, count);
  return count;
}

/// All but the `background` class are eligible.
Candidates read_candidates(Builder& b, OnnxNode& node, std::int64_t background) {
  for (const std::string_view name : {"plugin_version", "plugin_namespace"}) node.ignore(name);
  Value boxes = b.cast(require_float(node.input(0, 3, 4)), DType::kFloat32);
  Value scores = b.cast(require_float(node.input(1, 3, 4)), DType::kFloat32);
  if (boxes.rank() == 3) boxes = b.unsqueeze(boxes, {2});
  if (scores.rank() == 4) scores = b.squeeze(scores, {3});
  b.require_equal(boxes.dim(0), scores.dim(0), "the boxes are of {} images, but the scores of {}.");
  b.require_equal(boxes.dim(1), scores.dim(1), "there are {} boxes, but scores for {}.");
  b.require_equal(boxes.dim(3), 4, "a box has {} numbers, but must have {}.");
  b.require(less(0, scores.dim(1) * scores.dim(2)), "there are no boxes to choose from.");
  const Dim sets = boxes.dim(2) == 1 ? Dim(1) : scores.dim(2);
  boxes = b.expand(b.relabel(boxes, {scores.dim(0), scores.dim(1), boxes.dim(2), 4}),
                   {scores.dim(0), scores.dim(1), sets, 4});
  const Value is_background = b.equal(b.iota(scores.dim(2), 2, 3), b.scalar(background));
  return {boxes, scores, b.expand(unary(b, MapOp::kNot, is_background), scores.shape())};
}

/// The `scores` [groups, classes, n] of the boxes [groups, n, 4] that survive, and minus infinity for the others.
Value surviving_scores(Builder& b, Value boxes, Value scores, const SuppressionRule& rule) {
  const Value nothing = like(b, scores, -kInfinity);
  const Value order = b.stored(b.sort(scores, 2, scores.dim(2), /*descending=*/true));
  Value eligible = b.less(nothing, scores);
  if (rule.considered > 0) {
    Values at = coordinates(b, scores.shape());
    const Value is_early = b.expand(b.less(at[2], b.scalar(rule.considered)), scores.shape());
    at[2] = order;
    const Value none = b.known(DType::kBool, scores.shape(), {0});
    eligible = b.map(MapOp::kAnd, {eligible, b.scatter(none, at, std::vector<bool>(3), is_early, std::nullopt)});
  }
  const Value first = b.slice(boxes, 2, 0, 2);
  const Value second = b.slice(boxes, 2, 2, 2);
  const Value corners = b.concat({b.min(first, second), b.max(first, second) + (rule.counts_pixels ? 1 : 0)}, 2);
  const Value rows = b.suppress(order, eligible, corners, like(b, scores, rule.overlap), rule.kept);
  Values at;
  for (int axis = 0; axis < 3; ++axis) at.push_back(b.squeeze(b.slice(rows, 1, axis, 1), {1}));
  return b.scatter(b.expand(nothing, scores.shape()), at, std::vector<bool>(3), gather_inside(b, scores, at),
                   std::nullopt);
}

Detections detect(Builder& b, const Candidates& candidates, const SuppressionRule& rule) {
  const auto& [all_boxes, all_scores, eligible] = candidates;
  const Dim images = all_scores.dim(0);
  const Dim count = all_scores.dim(1);
  const Dim classes = all_scores.dim(2);
  const Value nothing = like(b, all_scores, -kInfinity);
  Value scores = b.move_axis(b.select(eligible, all_scores, nothing), 2, 1);
  Value boxes = b.move_axis(all_boxes, 2, 1);
  if (rule.ignores_classes) {
    boxes = merge_axes(b, b.expand(boxes, {images, classes, count, 4}), 1, 3);
    scores = b.reshape(scores, {images, 1, classes * count});
  } else {
    if (boxes.dim(1) != 1) scores = b.reshape(scores, {images * classes, 1, count});
    boxes = merge_axes(b, boxes, 0, 2);
  }
  Value survivors = b.reshape(surviving_scores(b, boxes, scores, rule), {images, classes * count});
  survivors = b.stored(b.pad(survivors, {0, 0}, {0, max(rule.kept - classes * count, 0)}, nothing));

  const Value best = b.sort(survivors, 1, rule.kept, /*descending=*/true);
  const Value image = b.iota(images, 0, 2);
  const Value best_scores = gather_inside(b, survivors, {image, best});
  Detections found{b.less(nothing, best_scores), b.map(MapOp::kRem, {best, b.scalar(count)}),
                   b.min(best / b.scalar(count), b.scalar(classes - 1))};
  const Value set = all_boxes.dim(2) == 1 ? b.scalar(0) : b.unsqueeze(found.classes, {2});
  const Value chosen =
      gather_inside(b, all_boxes, {b.iota(images, 0, 3), b.unsqueeze(found.places, {2}), set, b.iota(4, 2, 3)});
  found.boxes = b.select(b.unsqueeze(found.is_found, {2}), chosen, like(b, chosen, 0));
  found.scores = b.select(found.is_found, best_scores, like(b, chosen, 0));
  return found;
}

Value number_found(Builder& b, const Detections& found) { return sum(b, b.cast(found.is_found, DType::kInt32), {1}); }

Value padded_with(Builder& b, const Detections& found, Value x, std::int64_t filler) {
  return b.cast(b.select(found.is_found, x, b.scalar(filler)), DType::kInt32);
}

/// As corners. With anchors, a box is an offset: from an anchor's corners, or from its centre in units of its size.
Value decoded_boxes(Builder& b, OnnxNode& node, Value boxes) {
  const std::int64_t coding = node.integer("box_coding", 0);
  if (coding != 0 && coding != 1) invalid("box_coding is {}, but must be 0 for corners or 1 for centres.", coding);
  Value anchors;
  if (node.optional_input(2)) {
    anchors = b.cast(node.input(2, 3, 3), DType::kFloat32);
    b.require_equal(anchors.dim(2), 4, "an anchor has {} numbers, but must have {}.");
    anchors = fit(b, b.unsqueeze(anchors, {2}), boxes.shape());
  }
  if (coding == 0) return anchors ? boxes + anchors : boxes;
  Value centre = b.slice(boxes, 3, 0, 2);
  Value size = b.slice(boxes, 3, 2, 2);
  if (anchors) {
    centre = centre * b.slice(anchors, 3, 2, 2) + b.slice(anchors, 3, 0, 2);
    size = unary(b, MapOp::kExp, size) * b.slice(anchors, 3, 2, 2);
  }
  return b.concat({centre - size * 0.5, centre + size * 0.5}, 3);
}

Values lower_efficient_nms(Builder& b, OnnxNode& node) {
  Candidates candidates = read_candidates(b, node, node.integer("background_class", -1));
  candidates.boxes = decoded_boxes(b, node, candidates.boxes);
  if (node.flag("score_activation")) candidates.scores = unary(b, MapOp::kSigmoid, candidates.scores);
  const Value passes = b.less_equal(like(b, candidates.scores, node.real("score_threshold")), candidates.scores);
  candidates.eligible = b.map(MapOp::kAnd, {candidates.eligible, passes});
  const Detections found = detect(b, candidates,
                                  {.overlap = node.real("iou_threshold"),
                                   .kept = detection_count(node, "max_output_boxes"),
                                   .ignores_classes = node.flag("class_agnostic")});
  const DType dtype = node.input(0).dtype();
  return {number_found(b, found), b.cast(found.boxes, dtype), b.cast(found.scores, dtype),
          padded_with(b, found, found.classes, 0)};
}

Detections detect_above(Builder& b, Candidates candidates, double threshold, bool clips, const SuppressionRule& rule) {
  const Value passes = b.less(like(b, candidates.scores, threshold), candidates.scores);
  candidates.eligible = b.map(MapOp::kAnd, {candidates.eligible, passes});
  Detections found = detect(b, candidates, rule);
  if (clips) found.boxes = clamp(b, found.boxes, like(b, found.boxes, 0), like(b, found.boxes, 1));
  return found;
}

Values lower_batched_nms(Builder& b, OnnxNode& node) {
  // The shapes say the first two. The third trades the sort's precision for speed.
  for (const std::string_view name : {"shareLocation", "numClasses", "scoreBits"}) node.ignore(name);
  const bool counts_pixels = node.flag("caffeSemantics", true);
  const SuppressionRule rule{.overlap = node.real("iouThreshold"),
                             .kept = detection_count(node, "keepTopK"),
                             .considered = detection_count(node, "topK"),
                             .counts_pixels = !node.flag("isNormalized", true) && counts_pixels};
  const Detections found = detect_above(b, read_candidates(b, node, node.integer("backgroundLabelId", -1)),
                                        node.real("scoreThreshold"), node.flag("clipBoxes", true), rule);
  const DType dtype = node.input(0).dtype();
  return {number_found(b, found), b.cast(found.boxes, dtype), b.cast(found.scores, dtype),
          b.cast(padded_with(b, found, found.classes, -1), dtype)};
}

Values lower_mmdeploy_nms(Builder& b, OnnxNode& node) {
  for (const std::string_view name : {"num_classes", "is_normalized", "return_index"}) node.ignore(name);
  const SuppressionRule rule{.overlap = node.real("iou_threshold"),
                             .kept = detection_count(node, "keep_topk"),
                             .considered = node.integer("topk")};
  const Detections found = detect_above(b, read_candidates(b, node, node.integer("background_label_id", -1)),
                                        node.real("score_threshold"), node.flag("clip_boxes"), rule);
  return {b.cast(b.concat({found.boxes, b.unsqueeze(found.scores, {2})}, 2), node.input(0).dtype()),
          padded_with(b, found, found.classes, -1), padded_with(b, found, found.places, -1)};
}

}  // namespace

Operators plugin_nms_operators() {
  constexpr std::string_view kPlugin = "TensorRT's plugin.";
  return {
      {"BatchedNMSDynamic_TRT", 1, lower_batched_nms, kPlugin},
      {"BatchedNMS_TRT", 1, lower_batched_nms, kPlugin},
      {"EfficientNMS_TRT", 1, lower_efficient_nms, kPlugin},
      {"TRT.BatchedNMSDynamic_TRT", 1, lower_batched_nms},
      {"TRT.BatchedNMS_TRT", 1, lower_batched_nms},
      {"TRT.EfficientNMS_TRT", 1, lower_efficient_nms},
      {"mmdeploy.TRTBatchedNMS", 1, lower_mmdeploy_nms},
  };
}

}  // namespace steppe::onnx
