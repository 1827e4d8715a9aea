#include "onnx/ops/narrow.h"

#include <cmath>
#include <numbers>

#include "onnx/ops/bits.h"
#include "onnx/tensor_proto.h"

namespace steppe::onnx {
namespace {

/// The 8-bit float that maps convert to and from.
bool is_e4m3(const NarrowType& type) { return type.bits == 8 && type.kind == NarrowType::Kind::kFinite; }

Value binary_logarithm(Builder& b, Value x) { return unary(b, MapOp::kLog, x) * std::numbers::log2e; }

/// The whole part of `exponent`, as an index from `low` to `high`.
Value exponent_index(Builder& b, Value exponent, int low, int high) {
  return clamp(b, b.cast(unary(b, MapOp::kFloor, exponent), DType::kInt32), b.scalar(DType::kInt32, low),
               b.scalar(DType::kInt32, high));
}

struct Binade {
  Value exponent;  ///< Biased, and 1 for the subnormals.
  Value spacing;   ///< Between its numbers.
};

/// The logarithm errs near a power of two, which both binades round to. The nudge puts the power in its own.
Binade binade_of(Builder& b, Value magnitude, const NarrowType& type) {
  const int top = (1 << (type.bits - 1 - type.mantissa_bits)) - 1;
  std::vector<float> spacings;
  for (int e = 0; e <= top; ++e) spacings.push_back(std::ldexp(1.0F, e - type.exponent_bias - type.mantissa_bits));
  const Value exponent = exponent_index(b, binary_logarithm(b, magnitude) + (type.exponent_bias + 0.001), 1, top);
  const Value table = b.cast(vector_constant(b, DType::kFloat32, spacings), magnitude.dtype());
  return {exponent, gather_inside(b, table, {exponent})};
}

Value round_to_small_float(Builder& b, Value x, const NarrowType& type, bool saturates) {
  const Value spacing = binade_of(b, unary(b, MapOp::kAbs, x), type).spacing;
  Value y = unary(b, MapOp::kRound, x / spacing) * spacing;
  const Value zero = like(b, x, 0);
  const Value highest = like(b, x, type.highest());
  if (type.kind == NarrowType::Kind::kUnsignedZero) y = b.select(b.equal(y, zero), zero, y);
  // float4 has neither an infinity nor a NaN. ONNX's reference makes a NaN minus zero.
  if (type.bits < 8) return b.select(b.equal(y, y), clamp(b, y, -highest, highest), like(b, x, -0.0));
  if (saturates) return clamp(b, y, -highest, highest);
  const Value beyond = type.kind == NarrowType::Kind::kIeee ? y * kInfinity : like(b, x, std::nan(""));
  return b.select(b.less(highest, unary(b, MapOp::kAbs, y)), beyond, y);
}

Value round_to_power_of_two(Builder& b, Value x, const NarrowType& type, bool saturates, std::string_view mode) {
  const Value powers = b.cast(vector_constant(b, DType::kFloat32, type.numbers()), x.dtype());
  const Value low = like(b, x, type.lowest());
  const Value high = like(b, x, type.highest());
  const Value inside = clamp(b, unary(b, MapOp::kAbs, x), low, high);
  const Value code = exponent_index(b, binary_logarithm(b, inside) + (type.exponent_bias + 0.5), 0, 254);
  const Value near = gather_inside(b, powers, {code});
  const Value below = b.select(b.less(inside, near), near * 0.5, near);
  const Value rises = mode == "up" ? b.less(below, inside) : b.less_equal(below * 1.5, inside);
  const Value y = mode == "down" ? below : b.select(rises, below * 2, below);
  const Value is_number = saturates ? b.equal(x, x) : b.equal(inside, unary(b, MapOp::kAbs, x));
  return b.select(is_number, y, like(b, x, std::nan("")));
}

}  // namespace

OnnxValue constant_from(Builder& b, const TensorProto& proto) {
  if (proto.tensor) return b.constant(*proto.tensor);
  if (!proto.packed) unsupported("the element type {} is not supported.", element_type_name(proto.element_type));
  const NarrowType& type = *narrow_type_of(proto.element_type);
  const Shape shape(proto.packed->shape.begin(), proto.packed->shape.end());
  const Value codes = unpacked_codes(b, b.constant(proto.packed->bytes), type.bits, product(shape));
  return {decode_narrow(b, b.reshape(codes, shape), type), &type};
}

Value unpacked_codes(Builder& b, Value bytes, int bits, const Dim& count) {
  if (bytes.dtype() != DType::kUint8) invalid("packed codes are {}, but must be uint8.", name_of(bytes.dtype()));
  const int last = bytes.rank() - 1;
  b.require(less_equal(count * bits, bytes.dim(last) * 8), "{} bytes cannot hold {} codes of {} bits.",
            {bytes.dim(last), count, bits});
  if (bits == 8) return b.slice(bytes, last, 0, count);
  const Value shifts = b.cast(b.iota(8 / bits), DType::kUint8) * bits;
  const Value codes = bit_field(b, b.unsqueeze(bytes, {last + 1}), shifts, bits);
  return b.slice(merge_axes(b, codes, last, last + 2), last, 0, count);
}

Value decode_narrow(Builder& b, Value codes, const NarrowType& type) {
  if (type.bits < 8) codes = bit_field(b, codes, 0, type.bits);
  if (type.kind == NarrowType::Kind::kUnsigned) return codes;
  if (type.kind == NarrowType::Kind::kSigned) {
    const int sign = 1 << (type.bits - 1);
    return b.cast(b.map(MapOp::kXor, {codes, like(b, codes, sign)}), DType::kInt8) - sign;
  }
  if (is_e4m3(type)) return unary(b, MapOp::kFromFloat8, codes);
  return gather_inside(b, vector_constant(b, DType::kFloat32, type.numbers()), {b.cast(codes, DType::kInt32)});
}

Value encode_narrow(Builder& b, Value numbers, const NarrowType& type) {
  if (type.is_integer()) return bit_field(b, b.cast(numbers, DType::kUint8), 0, type.bits);
  if (is_e4m3(type)) return unary(b, MapOp::kToFloat8, numbers);
  const auto code = [&](int value) { return b.scalar(DType::kInt32, value); };
  const Value is_number = b.equal(numbers, numbers);
  if (type.kind == NarrowType::Kind::kPowerOfTwo) {
    const Value exponent = exponent_index(b, binary_logarithm(b, numbers) + (type.exponent_bias + 0.5), 0, 254);
    return b.cast(b.select(is_number, exponent, code(255)), DType::kUint8);
  }
  const int sign = 1 << (type.bits - 1);
  const int unit = 1 << type.mantissa_bits;
  const Value magnitude = unary(b, MapOp::kAbs, numbers);
  const Binade binade = binade_of(b, magnitude, type);
  const Value finite = (binade.exponent - 1) * unit + b.cast(magnitude / binade.spacing, DType::kInt32);
  const Value rest = b.select(b.less(magnitude, like(b, numbers, kInfinity)), finite, code(sign - unit));
  const Value is_negative = b.less(numbers + 1 / numbers, like(b, numbers, 0));  // Minus zero too.
  const Value nan = code(type.kind == NarrowType::Kind::kUnsignedZero ? sign : sign - 1);
  return b.cast(b.select(is_number, b.select(is_negative, rest + sign, rest), nan), DType::kUint8);
}

OnnxValue cast_to_narrow(Builder& b, OnnxNode& node, Value x, const NarrowType& type) {
  const bool saturates = node.flag("saturate", true);
  const std::string_view mode = node.choice("round_mode", {"up", "down", "nearest"});
  if (type.is_integer()) {
    // As with wider integers, a float saturates and an integer keeps its low bits.
    if (is_float(x.dtype())) x = clamp(b, x, like(b, x, type.lowest()), like(b, x, type.highest()));
    return {decode_narrow(b, b.cast(b.cast(x, DType::kInt32), DType::kUint8), type), &type};
  }
  const Value real = x.dtype() == DType::kFloat64 ? x : b.cast(x, DType::kFloat32);
  if (is_e4m3(type) && saturates && real.dtype() == DType::kFloat32)
    return {unary(b, MapOp::kFromFloat8, unary(b, MapOp::kToFloat8, real)), &type};
  const Value y = type.kind == NarrowType::Kind::kPowerOfTwo ? round_to_power_of_two(b, real, type, saturates, mode)
                                                             : round_to_small_float(b, real, type, saturates);
  return {b.cast(y, DType::kFloat32), &type};
}

}  // namespace steppe::onnx
