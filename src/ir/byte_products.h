// Convolutions and products of 8-bit operands. Padding is the code 0, and the sums have no zero points or scales.
#pragma once

#include <cstdint>
#include <optional>

#include "ir/graph.h"

namespace steppe {

enum class ByteProduct : std::uint8_t {
  kInt8,    ///< int8 by int8, with exact sums in int32.
  kUint8,   ///< uint8 by a weight of int8, with exact sums in int32.
  kFloat8,  ///< Both operands are uint8 that hold e4m3, and the sums are float32.
};

constexpr bool is_byte(DType dtype) { return dtype == DType::kInt8 || dtype == DType::kUint8; }

/// Whether it is a map from floats to codes.
inline bool is_quantization(Value value) { return value->is<prim::Map>() && gives_codes(value->as<prim::Map>()->op); }

/// The kind of a Conv, a MatMul or a packed form with these operands, if they have 8 bits.
inline std::optional<ByteProduct> byte_product_of(Value x, Value weight) {
  if (!is_byte(x.dtype())) return std::nullopt;
  if (weight.dtype() == DType::kUint8) return ByteProduct::kFloat8;
  return x.dtype() == DType::kInt8 ? ByteProduct::kInt8 : ByteProduct::kUint8;
}

inline std::optional<ByteProduct> byte_product_of(const Node& node) {
  const bool is_product = node.is<prim::Conv, prim::MatMul, prim::PackedConv, prim::PackedMatMul>();
  return is_product ? byte_product_of(node.inputs[0], node.inputs[1]) : std::nullopt;
}

/// The type of the result of any convolution or product with these operands.
inline DType sum_type(Value x, Value weight) {
  const auto kind = byte_product_of(x, weight);
  return !kind ? x.dtype() : *kind == ByteProduct::kFloat8 ? DType::kFloat32 : DType::kInt32;
}

}  // namespace steppe
