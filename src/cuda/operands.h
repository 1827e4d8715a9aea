// One row for each type in which matrix kernels multiply. Integers sum in int32, and the others in float32.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <optional>
#include <string_view>

#include "cuda/chips.h"
#include "cuda/kernels/launch.cuh"
#include "cuda/kernels/operand_types.cuh"
#include "ir/byte_products.h"
#include "ir/map_op.h"
#include "steppe/session.h"

namespace steppe::cuda {

struct OperandTraits {
  /// As `steppe explain` prints it, and as device code names it.
  std::string_view name;
  std::string_view device_name;
  /// What the first operand is in memory. Halves always multiply as their own type.
  DType dtype;
  /// The precision in which float32 tensors multiply as this.
  Precision precision = Precision::kFp32;
  /// The rate of the tensor cores, as a share of `Chip::tensor_flops`; 0 for plain multiply-adds.
  double tensor_rate = 0;
  /// The first compute capability that has its instructions.
  int first_chip = 0;
  /// The instructions truncate what they read, so operands go through this first. A tensor map does that by its type.
  std::optional<MapOp> rounding;
  CUtensorMapDataType tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  /// A finite float32 may be too large for it.
  bool may_overflow = false;
  /// The 8-bit products that multiply as this, in every precision.
  std::optional<ByteProduct> byte_product;

  bool uses_tensor_cores() const { return tensor_rate > 0; }
  int bytes() const { return static_cast<int>(size_of(dtype)); }
  /// The elements in one vector.
  int lanes() const { return kVectorBytes / bytes(); }
  DType sum_dtype() const {
    return byte_product && byte_product != ByteProduct::kFloat8 ? DType::kInt32 : DType::kFloat32;
  }
  /// As a share of that chip's rate on halves. A GeForce sums integers at full speed.
  double tensor_rate_on(const Chip& chip) const {
    return tensor_rate * (chip.segment == Segment::kGeForce && sum_dtype() == DType::kInt32 ? 2 : 1);
  }
};

/// The first row serves wherever no other does.
inline constexpr std::array kOperandTypes{
    OperandTraits{.name = "float32",
                  .device_name = "OperandType::kFloat32",
                  .dtype = DType::kFloat32,
                  .precision = Precision::kFp32},
    OperandTraits{.name = "tf32",
                  .device_name = "OperandType::kTf32",
                  .dtype = DType::kFloat32,
                  .precision = Precision::kTf32,
                  .tensor_rate = 0.5,
                  .first_chip = 80,
                  .rounding = MapOp::kRoundTf32,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_TFLOAT32},
    OperandTraits{.name = "float16",
                  .device_name = "OperandType::kFloat16",
                  .dtype = DType::kFloat16,
                  .precision = Precision::kFp16,
                  .tensor_rate = 1,
                  .first_chip = 75,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                  .may_overflow = true},
    OperandTraits{.name = "bfloat16",
                  .device_name = "OperandType::kBfloat16",
                  .dtype = DType::kBfloat16,
                  .precision = Precision::kBf16,
                  .tensor_rate = 1,
                  .first_chip = 80,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},
    OperandTraits{.name = "int8",
                  .device_name = "OperandType::kInt8",
                  .dtype = DType::kInt8,
                  .tensor_rate = 2,
                  .first_chip = 75,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                  .byte_product = ByteProduct::kInt8},
    OperandTraits{.name = "uint8",
                  .device_name = "OperandType::kUint8",
                  .dtype = DType::kUint8,
                  .tensor_rate = 2,
                  .first_chip = 75,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                  .byte_product = ByteProduct::kUint8},
    OperandTraits{.name = "float8",
                  .device_name = "OperandType::kFloat8",
                  .dtype = DType::kUint8,
                  .tensor_rate = 2,
                  .first_chip = 89,
                  .tensor_map_type = CU_TENSOR_MAP_DATA_TYPE_UINT8,
                  .byte_product = ByteProduct::kFloat8},
};

/// The first row whose kernels take the same time as this one's.
inline const OperandTraits& first_as_fast_as(const OperandTraits& operand) {
  return *std::ranges::find_if(kOperandTypes, [&](const OperandTraits& row) {
    return row.tensor_rate == operand.tensor_rate && row.bytes() == operand.bytes();
  });
}

/// How a chip multiplies tensors of `dtype` in this precision.
constexpr const OperandTraits& operand_for(DType dtype, Precision precision, int compute_capability) {
  for (const OperandTraits& row : kOperandTypes) {
    const bool is_wanted = dtype == DType::kFloat32 ? row.precision == precision : row.dtype == dtype;
    if (is_wanted && !row.byte_product && compute_capability >= row.first_chip) return row;
  }
  return kOperandTypes.front();
}

inline const OperandTraits& operand_for(ByteProduct kind) {
  return *std::ranges::find(kOperandTypes, kind, &OperandTraits::byte_product);
}

}  // namespace steppe::cuda
