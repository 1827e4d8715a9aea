// From run-time element types and operations to the C++ types and functions of scalar_math.h.
#pragma once

#include <cstdint>

#include "base/fail.h"
#include "ir/map_op.h"
#include "ir/scalar_math.h"

namespace steppe {

/// Calls `visit` with a zero of the C++ type in which `dtype` is computed.
template <class Visit>
decltype(auto) with_arithmetic_type(DType dtype, Visit&& visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(bool{});
    case DType::kInt8:
      return visit(std::int8_t{});
    case DType::kUint8:
      return visit(std::uint8_t{});
    case DType::kInt16:
      return visit(std::int16_t{});
    case DType::kUint16:
      return visit(std::uint16_t{});
    case DType::kInt32:
      return visit(std::int32_t{});
    case DType::kUint32:
      return visit(std::uint32_t{});
    case DType::kInt64:
      return visit(std::int64_t{});
    case DType::kUint64:
      return visit(std::uint64_t{});
    case DType::kFloat64:
      return visit(double{});
    default:
      return visit(float{});
  }
}

#define STEPPE_UNARY(op, function) \
  case MapOp::op:                  \
    return visit([](T a) -> T { return math::function(a); });
#define STEPPE_BINARY(op, function) \
  case MapOp::op:                   \
    return visit([](T a, T b) { return math::function(a, b); });

/// Calls `visit` with the stateless function object of a one-operand `op`, other than kCast, on `T`.
template <class T, class Visit>
decltype(auto) with_unary(MapOp op, Visit&& visit) {
  switch (op) {
    STEPPE_UNARY(kNeg, neg)
    STEPPE_UNARY(kAbs, abs)
    default:
      break;
  }
  if constexpr (math::kFloat<T>) {
    switch (op) {
      STEPPE_UNARY(kFloor, floor)
      STEPPE_UNARY(kCeil, ceil)
      STEPPE_UNARY(kRound, rint)
      STEPPE_UNARY(kRoundTf32, round_tf32)
      STEPPE_UNARY(kSqrt, sqrt)
      STEPPE_UNARY(kExp, exp)
      STEPPE_UNARY(kExpm1, expm1)
      STEPPE_UNARY(kLog, log)
      STEPPE_UNARY(kLog1p, log1p)
      STEPPE_UNARY(kSigmoid, sigmoid)
      STEPPE_UNARY(kErf, erf)
      STEPPE_UNARY(kSin, sin)
      STEPPE_UNARY(kCos, cos)
      STEPPE_UNARY(kTan, tan)
      STEPPE_UNARY(kAsin, asin)
      STEPPE_UNARY(kAcos, acos)
      STEPPE_UNARY(kAtan, atan)
      STEPPE_UNARY(kSinh, sinh)
      STEPPE_UNARY(kCosh, cosh)
      STEPPE_UNARY(kTanh, tanh)
      STEPPE_UNARY(kAsinh, asinh)
      STEPPE_UNARY(kAcosh, acosh)
      STEPPE_UNARY(kAtanh, atanh)
      default:
        break;
    }
  } else {
    if (op == MapOp::kNot) return visit([](T a) -> T { return math::bit_not(a); });
  }
  fail(ErrorKind::kInternal, "internal error: {} is not defined on this type", name_of(op));
}

/// The same for two operands. The function returns `T`, or bool for a comparison.
template <class T, class Visit>
decltype(auto) with_binary(MapOp op, Visit&& visit) {
  switch (op) {
    STEPPE_BINARY(kAdd, add)
    STEPPE_BINARY(kSub, sub)
    STEPPE_BINARY(kMul, mul)
    STEPPE_BINARY(kDiv, div)
    STEPPE_BINARY(kRem, rem)
    STEPPE_BINARY(kPow, pow)
    STEPPE_BINARY(kMin, min)
    STEPPE_BINARY(kMax, max)
    STEPPE_BINARY(kEqual, equal)
    STEPPE_BINARY(kLess, less)
    STEPPE_BINARY(kLessEqual, less_equal)
    default:
      break;
  }
  if constexpr (!math::kFloat<T>) {
    switch (op) {
      STEPPE_BINARY(kAnd, bit_and)
      STEPPE_BINARY(kOr, bit_or)
      STEPPE_BINARY(kXor, bit_xor)
      STEPPE_BINARY(kShiftLeft, shift_left)
      STEPPE_BINARY(kShiftRight, shift_right)
      default:
        break;
    }
  }
  fail(ErrorKind::kInternal, "internal error: {} is not defined on this type", name_of(op));
}

/// Calls `visit` with a zero of the operand's type and the function object of an `op` that `converts_codes`.
template <class Visit>
decltype(auto) with_conversion(MapOp op, Visit&& visit) {
  switch (op) {
    case MapOp::kToInt8:
      return visit(float{}, [](float a) { return math::to_int8(a); });
    case MapOp::kToUint8:
      return visit(float{}, [](float a) { return math::to_uint8(a); });
    case MapOp::kToFloat8:
      return visit(float{}, [](float a) { return math::to_float8(a); });
    default:
      return visit(std::uint8_t{}, [](std::uint8_t a) { return math::from_float8(a); });
  }
}

#undef STEPPE_UNARY
#undef STEPPE_BINARY

}  // namespace steppe
