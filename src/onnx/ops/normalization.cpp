// Normalisations. Statistics are float32 even where the data are halves.
#include <algorithm>

#include "ir/stored_order.h"
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

struct Moments {
  Value mean;
  Value centred;
  Value variance;
};

/// In two passes: the mean of the squares less the square of the mean cancels badly.
Moments moments_of(Builder& b, Value x, const Axes& axes) {
  const Value centre = mean(b, x, axes);
  const Value centred = x - centre;
  return {centre, centred, mean(b, centred * centred, axes)};
}

Value inverse_deviation(Builder& b, OnnxNode& node, Value variance) {
  return 1 / unary(b, MapOp::kSqrt, variance + node.real("epsilon", 1e-5));
}

Value standardized(Builder& b, OnnxNode& node, Value x, const Axes& axes) {
  const Moments moments = moments_of(b, x, axes);
  return moments.centred * inverse_deviation(b, node, moments.variance);
}

Value wide_input(Builder& b, OnnxNode& node, int least_rank) {
  return widened(b, require_float(node.input(0, least_rank)));
}

/// Input `index`, which has an entry for each place on axis 1 of `x`, ready to broadcast against it.
Value per_channel(Builder& b, OnnxNode& node, int index, Value x) {
  return along(b, b.cast(node.input(index), x.dtype()), 1, x.rank(), x.dim(1), fmt::format("input {}", index));
}

Values lower_batch_normalization(Builder& b, OnnxNode& node) {
  const Value input = node.input(0);
  Value x = wide_input(b, node, 1);
  node.ignore("is_test");
  // A vector has one channel; without `spatial`, every position is a channel of its own.
  if (!node.flag("spatial", true) || x.rank() == 1) x = merge_axes(b, x, 1, x.rank());
  Value centre = per_channel(b, node, 3, x);
  Value variance = per_channel(b, node, 4, x);
  const double momentum = node.real("momentum", 0.9);
  Values outputs(1);
  if (node.flag("training_mode")) {
    Axes axes = axis_range(0, x.rank());
    std::erase(axes, 1);
    const Moments batch = moments_of(b, x, axes);
    const auto running = [&](Value old, Value now) {
      return b.cast(b.reshape(old * momentum + now * (1 - momentum), {old.size()}), node.input(3).dtype());
    };
    outputs.push_back(running(std::exchange(centre, batch.mean), batch.mean));
    outputs.push_back(running(std::exchange(variance, batch.variance), batch.variance));
  } else if (node.wants(1) && node.opset() < 14) {
    unsupported("it is in training mode; export the model for inference.");
  }
  // One product and one sum, with factors that depend only on the parameters, can join a convolution's weights.
  const Value scale = per_channel(b, node, 1, x) * inverse_deviation(b, node, variance);
  const Value shift = per_channel(b, node, 2, x) - centre * scale;
  const Value y = b.cast(x * scale + shift, input.dtype());
  outputs[0] = y.rank() == input.rank() ? y : b.reshape(y, input.shape());
  return outputs;
}

/// Whether `x` [batch, channels, ...] is a convolution's result, or otherwise has these groups of channels last in
/// memory.
bool has_groups_last(Value x, const Dim& groups) {
  constexpr std::int64_t kMaxChannels = 1 << 20;
  const auto order = stored_order(x);
  const std::int64_t channels = x.rank() > 2 ? x.dim(1).constant().value_or(0) : 0;
  return order && order->front() == 0 && order->back() == 1 && arithmetic_type(x.dtype()) == DType::kFloat32 &&
         channels > 0 && channels <= kMaxChannels && groups.constant() > 0 && channels % groups.offset() == 0;
}

/// Standardises such groups, and leaves the channels last.
Value standardized_in_place(Builder& b, OnnxNode& node, Value x, std::int64_t groups) {
  const Value stored = b.transpose(x, stored_order(x).value());
  const Value rows = b.reshape(stored, {x.dim(0), product(Shape(x.shape().begin() + 2, x.shape().end())), x.dim(1)});
  const prim::Moments statistics{.groups = groups, .epsilon = static_cast<float>(node.real("epsilon", 1e-5))};
  const Value both = b.add(statistics, {rows}, DType::kFloat32, {x.dim(0), 2, x.dim(1)});
  Shape shape(x.rank(), 1);
  std::copy_n(x.shape().begin(), 2, shape.begin());
  return (x - b.reshape(b.slice(both, 1, 0, 1), shape)) * b.reshape(b.slice(both, 1, 1, 1), shape);
}

/// Input `index`, which has an entry for each group, ready to broadcast against the channels of `x`.
Value per_group(Builder& b, OnnxNode& node, int index, Value x, std::int64_t groups) {
  const Value own = along(b, b.cast(node.input(index), x.dtype()), 0, 2, groups, fmt::format("input {}", index));
  Shape shape(x.rank(), 1);
  shape[1] = x.dim(1);
  return b.reshape(b.expand(own, {groups, floor_div(x.dim(1), groups)}), shape);
}

Value lower_instance_normalization(Builder& b, OnnxNode& node) {
  // PyTorch writes a group norm as an instance norm between two reshapes, which would bring the channels first.
  const Value input = require_float(node.input(0, 2));
  const bool is_regrouped =
      input->is<prim::Reshape>() && input->inputs[0].rank() > 2 && input->inputs[0].dim(0) == input.dim(0);
  if (const Value whole = is_regrouped ? input->inputs[0] : input; has_groups_last(whole, input.dim(1))) {
    const std::int64_t groups = input.dim(1).offset();
    const Value y = standardized_in_place(b, node, widened(b, whole), groups);
    return b.reshape(b.cast(y * per_group(b, node, 1, y, groups) + per_group(b, node, 2, y, groups), input.dtype()),
                     input.shape());
  }
  const Value x = widened(b, input);
  const Value y = standardized(b, node, x, axis_range(2, x.rank())) * per_channel(b, node, 1, x);
  return b.cast(y + per_channel(b, node, 2, x), input.dtype());
}

Value lower_group_normalization(Builder& b, OnnxNode& node) {
  node.ignore("stash_type");
  const Value x = wide_input(b, node, 2);
  const std::int64_t groups = node.integer("num_groups");
  if (groups < 1) invalid("num_groups is {}, but must be positive.", groups);
  const auto grouped = [&] { return split_axis(b, x, 1, {groups, floor_div(x.dim(1), groups)}); };
  const Value y = has_groups_last(x, groups)
                      ? standardized_in_place(b, node, x, groups)
                      : b.reshape(standardized(b, node, grouped(), axis_range(2, x.rank() + 1)), x.shape());
  // Opset 18 scales each group, and opset 21 each channel.
  const auto parameter = [&](int index) {
    return node.opset() >= 21 ? per_channel(b, node, index, y) : per_group(b, node, index, y, groups);
  };
  return b.cast(y * parameter(1) + parameter(2), node.input(0).dtype());
}

Axes trailing_axes(OnnxNode& node, Value x) { return axis_range(node.axis("axis", x.rank(), -1), x.rank()); }

/// Input `index`, ready to broadcast against `x`.
Value parameter(Builder& b, OnnxNode& node, int index, Value x) {
  return fit(b, b.cast(node.input(index), x.dtype()), x.shape());
}

Values lower_layer_normalization(Builder& b, OnnxNode& node) {
  const Value x = wide_input(b, node, 1);
  const DType stash = node.dtype("stash_type", DType::kFloat32);
  const Moments moments = moments_of(b, x, trailing_axes(node, x));
  const Value inverse = inverse_deviation(b, node, moments.variance);
  Value y = moments.centred * inverse * parameter(b, node, 1, x);
  if (node.optional_input(2)) y = y + parameter(b, node, 2, x);
  return {b.cast(y, node.input(0).dtype()), b.cast(moments.mean, stash), b.cast(inverse, stash)};
}

Value lower_rms_normalization(Builder& b, OnnxNode& node) {
  node.ignore("stash_type");
  const Value x = wide_input(b, node, 1);
  const Value y = x * inverse_deviation(b, node, mean(b, x * x, trailing_axes(node, x)));
  return b.cast(y * parameter(b, node, 1, x), node.input(1).dtype());
}

Value lower_mean_variance_normalization(Builder& b, OnnxNode& node) {
  const Value x = wide_input(b, node, 0);
  const Axes axes = resolve_axes(node.integers("axes", Integers{0, 2, 3}), x.rank());
  const Moments moments = moments_of(b, x, axes.empty() ? axis_range(0, x.rank()) : axes);
  const Value deviation = unary(b, MapOp::kSqrt, moments.variance) + node.real("epsilon", 1e-9);
  return b.cast(moments.centred / deviation, node.input(0).dtype());
}

Value lower_lp_normalization(Builder& b, OnnxNode& node) {
  const Value x = wide_input(b, node, 1);
  const Axes axes{node.axis("axis", x.rank(), -1)};
  const std::int64_t p = node.integer("p", 2);
  if (p != 1 && p != 2) invalid("p is {}, but must be 1 or 2.", p);
  const Value norm = p == 1 ? sum(b, unary(b, MapOp::kAbs, x), axes) : unary(b, MapOp::kSqrt, sum(b, x * x, axes));
  const Value zero = like(b, x, 0);
  return b.cast(b.select(b.equal(norm, zero), zero, x / norm), node.input(0).dtype());
}

Value lower_lrn(Builder& b, OnnxNode& node) {
  const Value x = b.move_axis(wide_input(b, node, 2), 1, node.input(0).rank() - 1);
  const int channels = x.rank() - 1;
  const std::int64_t size = node.integer("size");
  if (size < 1 || size > Builder::kMaxExtent) invalid("size is {}, but must be a positive extent.", size);
  Shape before(x.rank());
  Shape after(x.rank());
  before[channels] = (size - 1) / 2;
  after[channels] = size / 2;
  const Value taps = b.windows(b.pad(x, before, after, like(b, x, 0)), channels, x.dim(channels), 1, size, 1);
  const Value squares = b.squeeze(b.reduce(MapOp::kAdd, taps * taps, {x.rank()}, /*windowed=*/true), {x.rank()});
  const Value base = squares * (node.real("alpha", 1e-4) / static_cast<double>(size)) + node.real("bias", 1);
  return b.move_axis(b.cast(x * power(b, base, -node.real("beta", 0.75)), node.input(0).dtype()), channels, 1);
}

}  // namespace

Operators normalization_operators() {
  return {
      {"BatchNormalization", 1, lower_batch_normalization, "Training mode only from opset 14."},
      {"GroupNormalization", 18, lower_group_normalization},
      {"InstanceNormalization", 1, lower_instance_normalization},
      {"LRN", 1, lower_lrn},
      {"LayerNormalization", 1, lower_layer_normalization, "Before opset 17, as ONNX Runtime's optimizer writes it."},
      {"LpNormalization", 1, lower_lp_normalization},
      {"MeanVarianceNormalization", 9, lower_mean_variance_normalization},
      {"RMSNormalization", 23, lower_rms_normalization},
  };
}

}  // namespace steppe::onnx
