#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "steppe/elements.h"

namespace steppe {

constexpr bool is_half(DType dtype) { return dtype == DType::kFloat16 || dtype == DType::kBfloat16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && !is_float(dtype); }
constexpr bool is_signed_integer(DType dtype) {
  return dtype == DType::kInt8 || dtype == DType::kInt16 || dtype == DType::kInt32 || dtype == DType::kInt64;
}
/// Halves are a storage format: arithmetic on them is float32.
constexpr DType arithmetic_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

float float16_to_float(std::uint16_t bits);
std::uint16_t float_to_float16(float value);
inline float bfloat16_to_float(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }
std::uint16_t float_to_bfloat16(float value);

/// The low bits of `value` that the integer type holds, extended again to 64.
Bits wrap(std::int64_t value, DType dtype);
/// The least and greatest values of a type; for floats, the infinities.
Bits lowest(DType dtype);
Bits highest(DType dtype);

}  // namespace steppe
