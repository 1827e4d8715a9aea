// Resize and its forerunner, Upsample.
#include <cmath>

#include "ir/stored_order.h"
#include "onnx/ops/common.h"

namespace steppe::onnx {
namespace {

constexpr DType kReal = DType::kFloat32;
/// Each axis doubles the gathers that a linear sample takes at once.
constexpr std::size_t kMaxAxesSampledAtOnce = 3;

struct ResizedAxis {
  int axis = 0;
  Dim from;
  Dim to;
  Value scale;
  bool scale_is_ratio = false;  ///< It is exactly `to` / `from`.
  Value roi_start;
  Value roi_end;
};

struct Options {
  std::string_view mode;
  std::string_view transformation = "asymmetric";
  std::string_view rounding = "floor";
  double cubic_a = 0;
  bool excludes_outside = false;
  bool antialias = false;
  double extrapolation = 0;

  bool crops() const { return transformation == "tf_crop_and_resize"; }
};

/// A place in the input. Nearest sampling takes a ratio of integers where it can: a rounded scale misses the ties
/// between elements. Interpolation has no ties, and divides by the scale, which for a power of two is exact on a long
/// axis too.
struct Place {
  Value numerator;
  std::optional<Expr> denominator;
};

Value real_value(Builder& b, const Place& place) {
  return place.denominator ? b.cast(place.numerator, kReal) / number(b, *place.denominator, kReal) : place.numerator;
}

Place place_of(Builder& b, const Options& options, const ResizedAxis& axis, Value index) {
  const std::string_view kind = options.transformation;
  const Value is_single = b.equal(b.scalar(axis.to), b.scalar(1));
  const Value real_index = b.cast(index, kReal);
  if (kind == "align_corners") return {index * b.scalar(axis.from - 1), max(axis.to - 1, 1)};
  if (options.crops()) {
    const Value last = number(b, axis.from - 1, kReal);
    const Value spread = real_index * (axis.roi_end - axis.roi_start) * last / number(b, max(axis.to - 1, 1), kReal);
    return {b.select(is_single, (axis.roi_start + axis.roi_end) * 0.5 * last, axis.roi_start * last + spread)};
  }
  const bool from_centre = kind != "asymmetric";
  const bool to_centre = from_centre && kind != "tf_half_pixel_for_nn";
  Place place;
  if (axis.scale_is_ratio && options.mode == "nearest") {
    place = {(index * 2 + (from_centre ? 1 : 0)) * b.scalar(axis.from) - b.scalar(to_centre ? axis.to : 0),
             axis.to * 2};
  } else {
    place = {(real_index + (from_centre ? 0.5 : 0)) / axis.scale - (to_centre ? 0.5 : 0)};
    if (kind == "half_pixel_symmetric" && !axis.scale_is_ratio) {
      const Value from = number(b, axis.from, kReal);
      place.numerator = place.numerator + from * 0.5 * (1 - number(b, axis.to, kReal) / (axis.scale * from));
    }
  }
  if (kind == "pytorch_half_pixel") place.numerator = b.select(is_single, like(b, place.numerator, 0), place.numerator);
  return place;
}

Value clamp_index(Builder& b, Value index, const ResizedAxis& axis) {
  return clamp(b, b.cast(index, DType::kInt64), b.scalar(0), b.scalar(axis.from - 1));
}

/// Not yet clamped, and inexact below 0.
Value nearest(Builder& b, std::string_view rounding, const Place& place) {
  const bool halves = rounding.starts_with("round");
  const bool up = rounding == "ceil" || rounding == "round_prefer_floor";
  if (!place.denominator) {
    return unary(b, up ? MapOp::kCeil : MapOp::kFloor, place.numerator + (!halves ? 0 : up ? -0.5 : 0.5));
  }
  const Expr& unit = *place.denominator;
  const Expr shift = halves ? floor_div(up ? unit - 1 : unit, 2) : up ? unit - 1 : 0;
  return (place.numerator + b.scalar(shift)) / b.scalar(unit);
}

/// The number of times that each element repeats, if nearest sampling comes to just that.
std::optional<Dim> repeats_of(const Options& options, const ResizedAxis& axis) {
  const Dim factor = floor_div(axis.to, axis.from);
  if (!axis.scale_is_ratio || !factor.is_constant() || factor * axis.from != axis.to) return std::nullopt;
  const std::string_view kind = options.transformation;
  const bool centred = kind == "half_pixel" || kind == "pytorch_half_pixel" || kind == "half_pixel_symmetric";
  const bool cornered = kind == "asymmetric" || kind == "tf_half_pixel_for_nn";
  const bool repeats = (centred && options.rounding.starts_with("round")) ||
                       (cornered && options.rounding == "floor") ||
                       (kind == "asymmetric" && options.rounding == "round_prefer_floor" && factor == 2);
  return repeats ? std::optional(factor) : std::nullopt;
}

Value resize_nearest(Builder& b, const Options& options, Value x, const std::vector<ResizedAxis>& axes) {
  Shape times(x.rank(), 1);
  Values indices = coordinates(b, x.shape());
  bool only_repeats = true;
  for (const ResizedAxis& axis : axes) {
    const auto repeats = repeats_of(options, axis);
    only_repeats = only_repeats && repeats;
    times[axis.axis] = repeats.value_or(1);
    const Place place = place_of(b, options, axis, b.iota(axis.to, axis.axis, x.rank()));
    // Upsample and the first Resize round up when they shrink.
    const Value index = options.rounding != "legacy" ? nearest(b, options.rounding, place)
                                                     : b.select(b.less(axis.scale, like(b, axis.scale, 1)),
                                                                nearest(b, "ceil", place), nearest(b, "floor", place));
    indices[axis.axis] = clamp_index(b, index, axis);
  }
  return only_repeats ? repeat_elements(b, x, times) : gather_inside(b, x, indices);
}

/// Interpolates along `axes` from `first` on, between gathers that all read `x` itself.
Value sample_linear(Builder& b, const Options& options, Value x, const std::vector<ResizedAxis>& axes,
                    std::size_t first, Values indices) {
  if (first == axes.size()) return as_real(b, gather_inside(b, x, indices));
  const ResizedAxis& axis = axes[first];
  const Value unclamped = real_value(b, place_of(b, options, axis, b.iota(axis.to, axis.axis, x.rank())));
  const Value place = clamp(b, unclamped, b.scalar(kReal, 0), number(b, axis.from - 1, kReal));
  const Value below = unary(b, MapOp::kFloor, place);
  const auto sample = [&](Value index) {
    indices[axis.axis] = clamp_index(b, index, axis);
    return sample_linear(b, options, x, axes, first + 1, indices);
  };
  const Value low = sample(below);
  const Value high = sample(below + 1);
  const Value weight = b.cast(place - below, low.dtype());
  return low * (1 - weight) + high * weight;
}

/// Filters one axis, with a new axis over the taps. Antialiasing widens the filter as the axis shrinks.
Value filter_axis(Builder& b, const Options& options, Value x, const ResizedAxis& axis) {
  const int rank = x.rank() + 1;
  const bool is_cubic = options.mode == "cubic";
  const Value one = b.scalar(kReal, 1);
  const Value density = options.antialias ? b.min(axis.scale, one) : one;
  const Value reach = unary(b, MapOp::kCeil, (is_cubic ? 2 : 1) / density);
  const Dim taps = max(host_integer(b, b.cast(reach, DType::kInt64), "the filter's width"), 1) * 2;
  // Where threads share the taps, those lie in memory as the axis that they run along does.
  const int tap_axis = taps.is_constant() ? x.rank() : axis.axis + 1;
  const Value place = real_value(b, place_of(b, options, axis, b.iota(axis.to, axis.axis, rank)));
  const Value tap = unary(b, MapOp::kFloor, place) - reach + 1 + b.cast(b.iota(taps, tap_axis, rank), kReal);
  const Value distance = unary(b, MapOp::kAbs, tap - place) * density;
  const Value zero = b.scalar(kReal, 0);
  Value weights = is_cubic ? cubic_weight(b, distance, options.cubic_a) : b.max(1 - distance, zero);
  if (options.excludes_outside) {
    weights = b.select(between(b, tap, zero, number(b, axis.from - 1, kReal)), weights, zero);
  }
  if (options.excludes_outside || options.antialias) {
    weights = weights / b.reduce(MapOp::kAdd, weights, {tap_axis}, /*windowed=*/true);
  }
  const Value spaced = b.unsqueeze(x, {tap_axis});
  Values indices = coordinates(b, spaced.shape());
  indices[axis.axis] = clamp_index(b, tap, axis);
  const Value products = gather_inside(b, spaced, indices) * b.cast(weights, x.dtype());
  const auto order = stored_order(products).value_or(axis_range(0, rank));
  const Value sums = b.reduce(MapOp::kAdd, b.transpose(products, order), {inverse(order)[tap_axis]}, /*windowed=*/true);
  return b.squeeze(b.transpose(sums, inverse(order)), {tap_axis});
}

Value interpolate(Builder& b, const Options& options, Value x, const std::vector<ResizedAxis>& axes) {
  if (options.mode == "nearest") return resize_nearest(b, options, x, axes);
  Value y = as_real(b, x);
  if (options.mode != "cubic" && !options.antialias && axes.size() <= kMaxAxesSampledAtOnce) {
    y = sample_linear(b, options, x, axes, 0, coordinates(b, x.shape()));
  } else {
    for (const ResizedAxis& axis : axes) y = filter_axis(b, options, y, axis);
  }
  if (is_float(x.dtype())) return b.cast(y, x.dtype());
  // As in ONNX Runtime, plain linear sampling of integers truncates.
  if (options.mode == "cubic" || options.antialias) y = unary(b, MapOp::kRound, y);
  return saturated(b, y, x.dtype());
}

Value resize(Builder& b, const Options& options, Value x, std::vector<ResizedAxis> axes) {
  std::erase_if(axes, [&](const ResizedAxis& axis) {
    if (axis.to != axis.from || (!axis.scale_is_ratio && axis.from != 1)) return false;
    return !options.crops() ||
           (uniform_constant(axis.roi_start) == 0 && uniform_constant(axis.roi_end) == to_bits(1, kReal));
  });
  if (axes.empty()) return x;
  for (const ResizedAxis& axis : axes) {
    b.require(either(less(0, axis.from), equal(axis.to, 0)), "axis {} is empty, so it cannot be resized to {}.",
              {axis.axis, axis.to});
  }
  Value y = interpolate(b, options, x, axes);
  for (std::size_t i = 0; options.crops() && i < axes.size(); ++i) {
    const Value place = real_value(b, place_of(b, options, axes[i], b.iota(axes[i].to, axes[i].axis, x.rank())));
    const Value inside = between(b, place, b.scalar(kReal, 0), number(b, axes[i].from - 1, kReal));
    y = b.select(inside, y, like(b, y, options.extrapolation));
  }
  return y;
}

/// The entries of a vector that the host knows, each at rank 0.
Values host_reals(Builder& b, Value vector, std::string_view purpose) {
  Values entries;
  for (const Expr& entry : b.elements(b.cast(vector, kReal), purpose)) entries.push_back(b.known(kReal, {}, {entry}));
  return entries;
}

Dim floor_extent(Builder& b, Value extent) {
  return max(host_integer(b, b.cast(extent, DType::kInt64), "the new extents"), 0);
}

std::vector<ResizedAxis> by_scales(Builder& b, Value x, const Axes& axes, const Values& scales) {
  require_length(scales.size(), axes.size(), "scales");
  std::vector<ResizedAxis> resized;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Dim& from = x.dim(axes[i]);
    const Value is_positive = b.less(b.scalar(kReal, 0), scales[i]);
    b.require(b.elements(is_positive, "the scales").front(), "the scale of axis {} must be positive.", {axes[i]});
    // A scale such as 2 or 0.5 multiplies exactly, and gives an extent that later checks can reason about.
    constexpr std::int64_t kParts = 64;
    const double parts = as_double(uniform_constant(scales[i]).value_or(0)) * kParts;
    const bool is_exact = parts > 0 && parts <= Builder::kMaxExtent && parts == std::floor(parts);
    const Dim scaled = from * (is_exact ? static_cast<std::int64_t>(parts) : 0);
    const Dim to = is_exact ? floor_div(scaled, kParts) : floor_extent(b, number(b, from, kReal) * scales[i]);
    resized.push_back({axes[i], from, to, scales[i], is_exact && to * kParts == scaled});
  }
  return resized;
}

std::vector<ResizedAxis> by_sizes(Builder& b, Value x, const Axes& axes, const Shape& sizes, std::string_view policy) {
  require_length(sizes.size(), axes.size(), "sizes");
  std::vector<ResizedAxis> resized;
  Value common;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const Value scale = number(b, sizes[i], kReal) / number(b, x.dim(axes[i]), kReal);
    resized.push_back({axes[i], x.dim(axes[i]), sizes[i], scale, true});
    common = common ? b.map(policy == "not_larger" ? MapOp::kMin : MapOp::kMax, {common, scale}) : scale;
  }
  if (policy == "stretch") return resized;
  for (ResizedAxis& axis : resized) {
    axis = {axis.axis, axis.from, floor_extent(b, number(b, axis.from, kReal) * common + 0.5), common};
  }
  return resized;
}

Value lower_upsample(Builder& b, OnnxNode& node) {
  const Value x = node.input(0);
  Values scales;
  if (node.opset() >= 9) {
    scales = host_reals(b, node.input(1), "the scales");
  } else if (node.has("height_scale")) {
    for (const double scale : {1.0, 1.0, node.real("height_scale"), node.real("width_scale")}) {
      scales.push_back(b.scalar(kReal, scale));
    }
  } else {
    for (const float scale : node.reals("scales")) scales.push_back(b.scalar(kReal, scale));
  }
  Options options{node.choice("mode", {"nearest", "linear", "bilinear"})};
  for (const Value scale : scales) {
    if (uniform_constant(b.less(scale, like(b, scale, 1))) != 0) options.rounding = "legacy";
  }
  return resize(b, options, x, by_scales(b, x, axis_range(0, x.rank()), scales));
}

Value lower_resize(Builder& b, OnnxNode& node) {
  if (node.opset() < 11) return lower_upsample(b, node);
  const Value x = node.input(0);
  const Options options{node.choice("mode", {"nearest", "linear", "cubic"}),
                        node.choice("coordinate_transformation_mode",
                                    {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                     "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"}),
                        node.choice("nearest_mode", {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"}),
                        node.real("cubic_coeff_a", -0.75),
                        node.flag("exclude_outside"),
                        node.flag("antialias"),
                        node.real("extrapolation_value", 0)};
  const Axes axes = node.has("axes") ? resolve_axes(node.integers("axes"), x.rank()) : axis_range(0, x.rank());
  const std::string_view policy = node.choice("keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"});
  // Before opset 13, an empty tensor stands for an input that is left out.
  const auto given = [&](int index) {
    const Value input = node.optional_input(index);
    return input && b.pin(input.size(), "the number of scales or sizes") != 0 ? input : Value();
  };
  const Value scales = given(2);
  const Value sizes = given(3);
  if (!scales == !sizes) invalid("it has {} scales and sizes, but needs exactly one.", scales ? "both" : "neither of");
  auto resized = scales ? by_scales(b, x, axes, host_reals(b, scales, "the scales"))
                        : by_sizes(b, x, axes, host_shape(b, sizes, "the sizes"), policy);
  node.optional_input(1);
  if (options.crops()) {
    const Values roi = host_reals(b, node.input(1), "the roi");
    require_length(roi.size(), 2 * axes.size(), "roi");
    for (std::size_t i = 0; i < axes.size(); ++i) {
      resized[i].roi_start = roi[i];
      resized[i].roi_end = roi[axes.size() + i];
    }
  }
  return resize(b, options, x, resized);
}

}  // namespace

Operators resize_operators() {
  return {
      {"Resize", 10, lower_resize},
      {"Upsample", 1, lower_upsample},
  };
}

}  // namespace steppe::onnx
