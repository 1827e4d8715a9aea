// Reading and writing single elements of a host tensor, whatever its type.
#pragma once

#include <bit>
#include <cstdint>

#include "steppe/tensor.h"

namespace steppe {

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBfloat16 || dtype == DType::kFloat32 || dtype == DType::kFloat64;
}

/// One element of any type in 64 bits: an integer or bool as its value, a float as the bits of the equal double.
using Bits = std::int64_t;

inline double as_double(Bits bits) { return std::bit_cast<double>(bits); }
/// `value` converted to `dtype`, as Cast would.
STEPPE_API Bits to_bits(double value, DType dtype);

/// Element access that needs no alignment: weights lie in the mapped file at any address.
STEPPE_API Bits read_element(const void* data, DType dtype, std::int64_t index);
STEPPE_API void write_element(void* data, DType dtype, std::int64_t index, Bits bits);

}  // namespace steppe
