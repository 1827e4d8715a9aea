// The types in which matrix kernels multiply. cuda/operands.h has what the host knows of each, and the two files of
// intrinsics have their instructions. Host and device both compile this file.
#pragma once

namespace steppe {

struct Float16 {
  unsigned short bits;
};

struct Bfloat16 {
  unsigned short bits;
};

enum class OperandType : unsigned char { kFloat32, kTf32, kFloat16, kBfloat16 };

/// `Type` is what an operand is in memory.
template <OperandType kType>
struct ElementOf {
  using Type = float;
};
template <>
struct ElementOf<OperandType::kFloat16> {
  using Type = Float16;
};
template <>
struct ElementOf<OperandType::kBfloat16> {
  using Type = Bfloat16;
};

/// One instruction of the tensor cores takes this much of K, whatever the type.
constexpr int kMmaKBytes = 32;

}  // namespace steppe
