#include "ir/map_op.h"

#include "ir/dispatch.h"

namespace steppe {
namespace {

template <class T>
T decode(Bits bits) {
  if constexpr (math::kFloat<T>) {
    return static_cast<T>(as_double(bits));
  } else {
    return static_cast<T>(bits);
  }
}

template <class T>
Bits encode(T value, DType dtype) {
  if constexpr (math::kFloat<T>) {
    return to_bits(value, dtype);
  } else {
    return static_cast<Bits>(value);
  }
}

}  // namespace

Bits apply(MapOp op, DType operand, DType result, std::span<const Bits> operands) {
  if (op == MapOp::kSelect) return operands[0] != 0 ? operands[1] : operands[2];
  if (converts_codes(op)) {
    return with_conversion(
        op, [&]<class From>(From, auto function) { return encode(function(decode<From>(operands[0])), result); });
  }
  return with_arithmetic_type(operand, [&]<class T>(T) {
    const T a = decode<T>(operands[0]);
    if (op == MapOp::kCast) {
      return with_arithmetic_type(result, [&]<class To>(To) { return encode(math::cast<To>(a), result); });
    }
    if (arity(op) == 1) return with_unary<T>(op, [&](auto function) { return encode(function(a), result); });
    return with_binary<T>(op, [&](auto function) { return encode(function(a, decode<T>(operands[1])), result); });
  });
}

Bits identity_of(MapOp op, DType dtype) {
  switch (op) {
    case MapOp::kMul:
      return to_bits(1, dtype);
    case MapOp::kMin:
      return highest(dtype);
    case MapOp::kMax:
      return lowest(dtype);
    case MapOp::kAnd:
      return wrap(-1, dtype);
    default:
      return 0;
  }
}

}  // namespace steppe
