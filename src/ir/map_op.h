#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "base/dtype.h"

namespace steppe {

/// The pointwise operations. Integers wrap; nothing traps. `ir/scalar_math.h` defines each one for every back end.
enum class MapOp : std::uint8_t {
  // One operand of any type.
  kCast,  ///< Floats truncate toward zero and saturate; NaN gives 0.
  kNeg,
  kAbs,
  kNot,  ///< Logical on bool, bitwise on integers.
  // One float operand.
  kFloor,
  kCeil,
  kRound,      ///< Halves go to the even neighbour.
  kRoundTf32,  ///< To a 10-bit mantissa; float32 only.
  kSqrt,
  kExp,
  kExpm1,
  kLog,
  kLog1p,
  kSigmoid,
  kErf,
  kSin,
  kCos,
  kTan,
  kAsin,
  kAcos,
  kAtan,
  kSinh,
  kCosh,
  kTanh,
  kAsinh,
  kAcosh,
  kAtanh,
  // Between float32 and 8-bit codes. They round to the nearest, ties to even, and saturate. Unlike kRound, they let a
  // back end fuse or approximate the arithmetic before them, as a store in 16 bits does.
  kToInt8,  ///< NaN gives 0, here and in the next.
  kToUint8,
  kToFloat8,  ///< The result is the uint8 that holds an e4m3.
  kFromFloat8,
  // Two operands of one type.
  kAdd,
  kSub,
  kMul,
  kDiv,  ///< Integers truncate; dividing one by zero gives 0.
  kRem,  ///< Has the sign of the dividend, like fmod; an integer's remainder by zero is 0.
  kPow,  ///< An integer to a negative power is 0, unless it is 1 or -1.
  kMin,  ///< NaN passes through, from either side.
  kMax,
  kAnd,  ///< Logical on bool, bitwise on integers; so are the next two.
  kOr,
  kXor,
  kShiftLeft,  ///< Shifting by the width or more gives 0.
  kShiftRight,
  // Two operands of one type, and a bool result.
  kEqual,
  kLess,
  kLessEqual,
  // A bool, then two operands of one type.
  kSelect,
};

struct MapOpTraits {
  enum class Operands : std::uint8_t { kAny, kFloats, kBits };

  /// Of the operation's function in `scalar_math.h`.
  std::string_view name;
  int arity = 1;
  Operands operands = Operands::kAny;
  bool compares = false;
  /// It takes several instructions.
  bool is_costly = false;
  /// The result's type, if the operation converts.
  std::optional<DType> converts_to;
};

constexpr MapOpTraits traits_of(MapOp op) {
  using enum MapOpTraits::Operands;
  const auto rounding = [](std::string_view name) { return MapOpTraits{.name = name, .operands = kFloats}; };
  const auto function = [](std::string_view name) {
    return MapOpTraits{.name = name, .operands = kFloats, .is_costly = true};
  };
  const auto binary = [](std::string_view name) { return MapOpTraits{.name = name, .arity = 2}; };
  const auto bitwise = [](std::string_view name) { return MapOpTraits{.name = name, .arity = 2, .operands = kBits}; };
  const auto comparison = [](std::string_view name) { return MapOpTraits{.name = name, .arity = 2, .compares = true}; };
  // clang-format off
  switch (op) {
    case MapOp::kCast: return {.name = "cast"};
    case MapOp::kNeg: return {.name = "neg"};
    case MapOp::kAbs: return {.name = "abs"};
    case MapOp::kNot: return {.name = "bit_not", .operands = kBits};
    case MapOp::kFloor: return rounding("floor");
    case MapOp::kCeil: return rounding("ceil");
    case MapOp::kRound: return rounding("rint");
    case MapOp::kRoundTf32: return rounding("round_tf32");
    case MapOp::kSqrt: return function("sqrt");
    case MapOp::kExp: return function("exp");
    case MapOp::kExpm1: return function("expm1");
    case MapOp::kLog: return function("log");
    case MapOp::kLog1p: return function("log1p");
    case MapOp::kSigmoid: return function("sigmoid");
    case MapOp::kErf: return function("erf");
    case MapOp::kSin: return function("sin");
    case MapOp::kCos: return function("cos");
    case MapOp::kTan: return function("tan");
    case MapOp::kAsin: return function("asin");
    case MapOp::kAcos: return function("acos");
    case MapOp::kAtan: return function("atan");
    case MapOp::kSinh: return function("sinh");
    case MapOp::kCosh: return function("cosh");
    case MapOp::kTanh: return function("tanh");
    case MapOp::kAsinh: return function("asinh");
    case MapOp::kAcosh: return function("acosh");
    case MapOp::kAtanh: return function("atanh");
    case MapOp::kToInt8: return {.name = "to_int8", .operands = kFloats, .converts_to = DType::kInt8};
    case MapOp::kToUint8: return {.name = "to_uint8", .operands = kFloats, .converts_to = DType::kUint8};
    case MapOp::kToFloat8: return {.name = "to_float8", .operands = kFloats, .converts_to = DType::kUint8};
    case MapOp::kFromFloat8: return {.name = "from_float8", .operands = kBits, .converts_to = DType::kFloat32};
    case MapOp::kAdd: return binary("add");
    case MapOp::kSub: return binary("sub");
    case MapOp::kMul: return binary("mul");
    case MapOp::kDiv: return binary("div");
    case MapOp::kRem: return binary("rem");
    case MapOp::kMin: return binary("min");
    case MapOp::kMax: return binary("max");
    case MapOp::kAnd: return bitwise("bit_and");
    case MapOp::kOr: return bitwise("bit_or");
    case MapOp::kXor: return bitwise("bit_xor");
    case MapOp::kShiftLeft: return bitwise("shift_left");
    case MapOp::kShiftRight: return bitwise("shift_right");
    case MapOp::kEqual: return comparison("equal");
    case MapOp::kLess: return comparison("less");
    case MapOp::kLessEqual: return comparison("less_equal");
    case MapOp::kPow: return {.name = "pow", .arity = 2, .is_costly = true};
    case MapOp::kSelect: return {.name = "select", .arity = 3};
  }
  // clang-format on
  return {};
}

constexpr std::string_view name_of(MapOp op) { return traits_of(op).name; }
constexpr int arity(MapOp op) { return traits_of(op).arity; }
constexpr bool compares(MapOp op) { return traits_of(op).compares; }
constexpr bool needs_float(MapOp op) { return traits_of(op).operands == MapOpTraits::Operands::kFloats; }
constexpr bool needs_bits(MapOp op) { return traits_of(op).operands == MapOpTraits::Operands::kBits; }
constexpr bool converts_codes(MapOp op) { return traits_of(op).converts_to.has_value(); }
constexpr bool gives_codes(MapOp op) { return converts_codes(op) && needs_float(op); }
/// Of any operation but kCast. `operand` is the type of the last operand.
constexpr DType result_type(MapOp op, DType operand) {
  return compares(op) ? DType::kBool : traits_of(op).converts_to.value_or(operand);
}

/// One operation on host scalars. `operand` is the type of the last operand.
Bits apply(MapOp op, DType operand, DType result, std::span<const Bits> operands);

/// The value that leaves a reduction by kAdd, kMul, kMin, kMax, kAnd or kOr unchanged.
Bits identity_of(MapOp op, DType dtype);

}  // namespace steppe
