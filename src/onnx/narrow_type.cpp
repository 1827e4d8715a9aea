#include "onnx/narrow_type.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

namespace steppe::onnx {
namespace {

using NarrowKind = NarrowType::Kind;

constexpr std::array<NarrowType, 10> kNarrowTypes{{
    {.element_type = 17, .bits = 8, .kind = NarrowKind::kFinite, .mantissa_bits = 3, .exponent_bias = 7},
    {.element_type = 18, .bits = 8, .kind = NarrowKind::kUnsignedZero, .mantissa_bits = 3, .exponent_bias = 8},
    {.element_type = 19, .bits = 8, .kind = NarrowKind::kIeee, .mantissa_bits = 2, .exponent_bias = 15},
    {.element_type = 20, .bits = 8, .kind = NarrowKind::kUnsignedZero, .mantissa_bits = 2, .exponent_bias = 16},
    {.element_type = 21, .bits = 4, .kind = NarrowKind::kUnsigned},
    {.element_type = 22, .bits = 4, .kind = NarrowKind::kSigned},
    {.element_type = 23, .bits = 4, .kind = NarrowKind::kFinite, .mantissa_bits = 1, .exponent_bias = 1},
    {.element_type = 24, .bits = 8, .kind = NarrowKind::kPowerOfTwo, .exponent_bias = 127},
    {.element_type = 25, .bits = 2, .kind = NarrowKind::kUnsigned},
    {.element_type = 26, .bits = 2, .kind = NarrowKind::kSigned},
}};

float number_of_code(const NarrowType& type, int code) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  const int sign = 1 << (type.bits - 1);
  if (type.kind == NarrowKind::kUnsigned) return static_cast<float>(code);
  if (type.kind == NarrowKind::kSigned) return static_cast<float>((code ^ sign) - sign);
  if (type.kind == NarrowKind::kPowerOfTwo) return code == 255 ? kNan : std::ldexp(1.0F, code - type.exponent_bias);
  if (type.kind == NarrowKind::kUnsignedZero && code == sign) return kNan;
  if (code >= sign) return -number_of_code(type, code - sign);
  if (type.kind == NarrowKind::kFinite && code == 127) return kNan;
  const int unit = 1 << type.mantissa_bits;
  if (type.kind == NarrowKind::kIeee && code >= sign - unit) {
    return code == sign - unit ? std::numeric_limits<float>::infinity() : kNan;
  }
  const int exponent = code / unit;
  const int significand = code % unit + (exponent > 0 ? unit : 0);
  return std::ldexp(static_cast<float>(significand), std::max(exponent, 1) - type.exponent_bias - type.mantissa_bits);
}

std::vector<float> finite_numbers(const NarrowType& type) {
  std::vector<float> all = type.numbers();
  std::erase_if(all, [](float number) { return !std::isfinite(number); });
  return all;
}

}  // namespace

std::vector<float> NarrowType::numbers() const {
  std::vector<float> all;
  for (int code = 0; code < 1 << bits; ++code) all.push_back(number_of_code(*this, code));
  return all;
}

double NarrowType::lowest() const { return std::ranges::min(finite_numbers(*this)); }
double NarrowType::highest() const { return std::ranges::max(finite_numbers(*this)); }

const NarrowType* narrow_type_of(std::int64_t element_type) {
  const auto* found = std::ranges::find(kNarrowTypes, element_type, &NarrowType::element_type);
  return found == kNarrowTypes.end() ? nullptr : found;
}

}  // namespace steppe::onnx
