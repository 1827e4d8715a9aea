#include "passes/quantized_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

#include "ir/fold.h"
#include "ir/plain_views.h"
#include "passes/codings.h"

namespace steppe {
namespace {

/// A dequantisation, and the views that passes put after it, are far shorter.
constexpr int kMostSteps = 24;

/// The inputs whose elements it only moves.
std::span<const Value> moved_inputs(Value x) {
  const std::span<const Value> inputs = x->inputs;
  if (x->is<prim::Concat>()) return inputs;
  return inputs.first(x->is<prim::View, prim::Reshape, prim::Gather>() ? 1 : 0);
}

/// Whether the bytes surely hold 4-bit numbers. The importer widens those that a file has.
bool fits_four_bits(Value x) {
  if (const auto moved = moved_inputs(x); !moved.empty()) return std::ranges::all_of(moved, fits_four_bits);
  const int least = x.dtype() == DType::kInt8 ? -8 : 0;
  const auto fits = [&](Bits number) { return number >= least && number < least + 16; };
  if (x->is_map(MapOp::kAnd)) {
    const auto mask = uniform_constant(x->inputs[1]);
    return mask && *mask >= 0 && fits(*mask);
  }
  // A sign is extended as (code ^ 8) - 8.
  if (x->is_map(MapOp::kXor) && least == 0) return uniform_constant(x->inputs[1]) == 8 && fits_four_bits(x->inputs[0]);
  if (x->is_map(MapOp::kSub) && least < 0 && uniform_constant(x->inputs[1]) == 8 &&
      x->inputs[0]->is_map(MapOp::kCast)) {
    const Value codes = x->inputs[0]->inputs[0];
    return codes.dtype() == DType::kUint8 && fits_four_bits(codes);
  }
  const auto* constant = x->as<prim::Constant>();
  for (std::int64_t i = 0; constant != nullptr && i < constant->tensor.size(); ++i) {
    if (!fits(read_element(constant->tensor.data(), x.dtype(), i))) return false;
  }
  return constant != nullptr;
}

/// The type that its elements had before they were widened and moved.
DType original_type(Value x) {
  if (x->is_map(MapOp::kCast) && size_of(x.dtype()) >= 4 && (is_float(x.dtype()) || is_byte(x->inputs[0].dtype())))
    return size_of(x->inputs[0].dtype()) <= 4 ? original_type(x->inputs[0]) : x.dtype();
  const auto moved = moved_inputs(x);
  if (moved.empty()) return x.dtype();
  const DType first = original_type(moved.front());
  const auto is_alike = [&](Value part) { return original_type(part) == first; };
  return std::ranges::all_of(moved.subspan(1), is_alike) ? first : x.dtype();
}

std::int64_t block_along(Value x, int axis, int steps);

std::int64_t block_through_reshape(Value x, int axis, int steps) {
  const auto stride_of = [](Value of, int own) {
    return product(Shape(of.shape().begin() + own + 1, of.shape().end())).offset();
  };
  const Value input = x->inputs[0];
  if (base_of(x).size() == 1) return 0;
  if (!static_extents(x.shape()) || !static_extents(input.shape())) return 1;
  const std::int64_t stride = stride_of(x, axis);
  const std::int64_t reach = stride * x.dim(axis).offset();
  for (int from = 0; from < input.rank(); ++from) {
    const std::int64_t own_stride = stride_of(input, from);
    const std::int64_t own_reach = own_stride * input.dim(from).offset();
    if (stride % own_reach == 0 || own_stride % reach == 0) continue;
    const std::int64_t block = block_along(input, from, steps);
    if (own_stride == stride && own_reach == reach) return block;
    if (block != 0) return 1;
  }
  return 0;
}

/// The elements of a constant change along `axis` only at multiples of this, or never if it is 0.
std::int64_t block_along(Value x, int axis, int steps) {
  if (x.dim(axis) == 1 || uniform_constant(x)) return 0;
  if (++steps > 2 * kMostSteps) return 1;
  if (const auto* iota = x->as<prim::Iota>()) return iota->axis == axis ? 1 : 0;
  if (x->is<prim::Reshape>()) return block_through_reshape(x, axis, steps);
  if (const auto* view = x->as<prim::View>()) {
    const auto& [source, step] = view->axes[axis];
    const std::int64_t block = source < 0 ? 0 : block_along(x->inputs[0], source, steps);
    if (block == 0) return 0;
    const bool is_plain = step == 1 && std::ranges::count(view->axes, source, &prim::View::Axis::source) == 1;
    return is_plain ? std::gcd(block, view->starts[source].offset()) : 1;
  }
  if (x->is_map(MapOp::kDiv) && x->inputs[0]->is<prim::Iota>() && x->inputs[0]->as<prim::Iota>()->axis == axis)
    return std::max<std::int64_t>(uniform_constant(x->inputs[1]).value_or(1), 1);
  const auto* concat = x->as<prim::Concat>();
  if (!x->is<prim::Map, prim::Gather>() && (concat == nullptr || concat->axis == axis)) return 1;
  std::int64_t block = 0;
  for (const Value input : std::span(x->inputs).subspan(x->is<prim::Gather>() ? 1 : 0))
    block = std::gcd(block, block_along(input, axis, steps));
  return block;
}

/// What holds the zero points with their offset. uint8 stands for integers that any float holds.
DType zero_point_type_of(const CodeParts& parts) {
  if (is_byte(parts.zero_point_type)) {
    const int most = parts.zero_points ? (parts.zero_point_type == DType::kInt8 ? 127 : 255) : 0;
    return most + parts.offset < 256 ? DType::kUint8 : DType::kFloat32;
  }
  return parts.offset == 0 ? parts.zero_point_type : DType::kFloat32;
}

class Splitter {
 public:
  /// Unless it `keeps_types`, the codes become uint8 and the zero points float32, and there are no 8-bit floats.
  Splitter(Builder& builder, bool keeps_types) : b_(builder), keeps_types_(keeps_types) {}

  std::optional<CodeParts> split(Value x, int steps = 0) {
    if (is_byte(x.dtype())) return of_codes(x);
    if (keeps_types_ && x->is_map(MapOp::kFromFloat8)) return CodeParts{.codes = x->inputs[0], .is_float8 = true};
    if (++steps > kMostSteps) return std::nullopt;
    if (x->is<prim::Concat>()) return joined(x, steps);
    if (x->is<prim::View, prim::Reshape>()) {
      std::optional<CodeParts> parts = split(x->inputs[0], steps);
      if (!parts) return parts;
      for (Value* part : {&parts->codes, &parts->zero_points, &parts->scales}) {
        if (*part) *part = b_.add(x->primitive, {*part}, part->dtype(), x.shape());
      }
      return parts;
    }
    if (x->is_map(MapOp::kCast)) {
      const bool is_exact = is_float(x.dtype()) || (x.dtype() == DType::kInt32 && is_byte(x->inputs[0].dtype()));
      return is_exact ? split(x->inputs[0], steps) : std::nullopt;
    }
    if (x->is_map(MapOp::kSub)) return shifted(x, steps);
    if (!is_float(x.dtype()) || (!x->is_map(MapOp::kMul) && !x->is_map(MapOp::kDiv))) return std::nullopt;
    const std::optional<CodeParts> parts = scaled(x, 0, steps);
    return parts || x->is_map(MapOp::kDiv) ? parts : scaled(x, 1, steps);
  }

  Value zero_points_of(const CodeParts& parts) {
    const Value offset = b_.known(zero_point_dtype(), parts.codes.shape(), {to_bits(parts.offset, zero_point_dtype())});
    return parts.zero_points ? parts.zero_points + offset : offset;
  }

 private:
  DType zero_point_dtype() const { return keeps_types_ ? DType::kInt32 : DType::kFloat32; }
  Value spread(Value x, DType dtype, const Shape& shape) { return b_.expand(b_.cast(x, dtype), shape); }

  CodeParts of_codes(Value x) {
    const int bits = fits_four_bits(x) ? 4 : 8;
    if (keeps_types_ || x.dtype() == DType::kUint8) return {.codes = x, .bits = bits};
    const int offset = 1 << (bits - 1);
    return {.codes = b_.cast(b_.cast(x, DType::kInt32) + offset, DType::kUint8), .offset = offset, .bits = bits};
  }

  std::optional<CodeParts> shifted(Value x, int steps) {
    std::optional<CodeParts> parts = x->inputs[0].shape() == x.shape() ? split(x->inputs[0], steps) : std::nullopt;
    if (!parts || parts->scales || parts->zero_points || parts->is_float8) return std::nullopt;
    const DType codes = parts->codes.dtype();
    if (const double zero = uniform_number(x->inputs[1]).value_or(NAN) + parts->offset;
        zero == std::floor(zero) && zero >= static_cast<double>(lowest(codes)) &&
        zero <= static_cast<double>(highest(codes))) {
      parts->offset = static_cast<int>(zero);
      return parts;
    }
    parts->zero_points = spread(x->inputs[1], zero_point_dtype(), x.shape());
    parts->zero_point_type = parts->offset == 0 || !keeps_types_ ? original_type(x->inputs[1]) : x.dtype();
    return keeps_types_ && !is_integer(parts->zero_point_type) ? std::nullopt : parts;
  }

  std::optional<CodeParts> scaled(Value x, int side, int steps) {
    std::optional<CodeParts> parts =
        x->inputs[side].shape() == x.shape() ? split(x->inputs[side], steps) : std::nullopt;
    if (!parts) return parts;
    const Value factor = spread(x->inputs[1 - side], DType::kFloat32, x.shape());
    if (parts->scales) {
      parts->scales = b_.map(x->as<prim::Map>()->op, {parts->scales, factor});
      parts->scale_type = DType::kFloat32;
    } else if (x->is_map(MapOp::kMul)) {
      parts->scales = factor;
      parts->scale_type = original_type(x->inputs[1 - side]);
    } else {
      parts->scales = 1 / factor;
    }
    return parts;
  }

  std::optional<CodeParts> joined(Value x, int steps) {
    std::optional<CodeParts> whole;
    Values codes;
    Values zero_points;
    Values scales;
    bool share_zero_point = true;
    for (const Value input : x->inputs) {
      const std::optional<CodeParts> parts = split(input, steps);
      if (!parts || !parts->scales) return std::nullopt;
      if (!whole) {
        whole = parts;
        whole->zero_point_type = zero_point_type_of(*parts);
      }
      if (parts->codes.dtype() != whole->codes.dtype() || parts->is_float8 != whole->is_float8) return std::nullopt;
      share_zero_point = share_zero_point && !parts->zero_points && parts->offset == whole->offset;
      whole->bits = std::max(whole->bits, parts->bits);
      if (parts->scale_type != whole->scale_type) whole->scale_type = DType::kFloat32;
      if (zero_point_type_of(*parts) != whole->zero_point_type) whole->zero_point_type = DType::kFloat32;
      codes.push_back(parts->codes);
      zero_points.push_back(zero_points_of(*parts));
      scales.push_back(parts->scales);
    }
    if (!whole) return whole;
    const auto concat = [&](Values parts) { return b_.add(x->primitive, parts, parts[0].dtype(), x.shape()); };
    whole->codes = concat(codes);
    whole->scales = concat(scales);
    if (share_zero_point) return whole;
    whole->zero_points = concat(zero_points);
    whole->offset = 0;
    if (keeps_types_) whole->zero_point_type = DType::kInt32;
    return whole;
  }

  Builder& b_;
  bool keeps_types_;
};

bool is_from_bytes(Value x, int steps) {
  if (is_byte(x.dtype())) return true;
  // A norm of a quantised table's rows scales them too, but not by a constant.
  const bool is_affine = (x->is_map(MapOp::kMul) || x->is_map(MapOp::kSub)) && x->inputs[1]->is_constant;
  const bool passes = is_affine || x->is<prim::View, prim::Reshape>() || x->is_map(MapOp::kCast);
  return passes && steps < kMostSteps && is_from_bytes(x->inputs[0], steps + 1);
}

}  // namespace

std::optional<QuantizedWeight> as_quantized_weight(Value weight) {
  if (!weight->is_constant || weight.rank() != 2) return std::nullopt;
  Builder& b = builder_of(weight);
  Splitter splitter(b, false);
  const std::optional<CodeParts> parts = splitter.split(weight);
  if (!parts || !parts->scales) return std::nullopt;
  const DType zero_point_type = zero_point_type_of(*parts);
  const bool are_integers = zero_point_type == DType::kUint8;
  const bool stay_halves = is_half(parts->scale_type) && (are_integers || zero_point_type == parts->scale_type);
  const DType dtype = stay_halves ? parts->scale_type : DType::kFloat32;
  const Value zero_points = splitter.zero_points_of(*parts);
  return QuantizedWeight{.codes = parts->codes,
                         .scales = b.cast(parts->scales, dtype),
                         .zero_points = b.cast(zero_points, dtype),
                         .bits = parts->bits,
                         .block = std::gcd(block_along(parts->scales, 0, 0), block_along(zero_points, 0, 0)),
                         .zero_point = parts->zero_points ? std::nullopt : std::optional(parts->offset),
                         .has_integer_zero_points = are_integers};
}

std::optional<CodeParts> split_codes(Value x) { return Splitter(builder_of(x), true).split(x); }

bool varies_along(Value part, int axis) { return block_along(part, axis, 0) != 0; }

bool is_dequantized(Value x) { return is_from_bytes(x, 0); }

}  // namespace steppe
