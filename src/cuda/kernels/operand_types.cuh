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

/// `kFloat8` is e4m3. `kUint8` has signed weights.
enum class OperandType : unsigned char { kFloat32, kTf32, kFloat16, kBfloat16, kInt8, kUint8, kFloat8 };

/// What the first operand and the second are in memory, and the type of the accumulators.
template <class A, class B = A, class Accumulator = float>
struct Elements {
  using Type = A;
  using Weight = B;
  using Sum = Accumulator;
};

template <OperandType kType>
struct ElementOf : Elements<float> {};
template <>
struct ElementOf<OperandType::kFloat16> : Elements<Float16> {};
template <>
struct ElementOf<OperandType::kBfloat16> : Elements<Bfloat16> {};
template <>
struct ElementOf<OperandType::kInt8> : Elements<signed char, signed char, int> {};
template <>
struct ElementOf<OperandType::kUint8> : Elements<unsigned char, signed char, int> {};
template <>
struct ElementOf<OperandType::kFloat8> : Elements<unsigned char> {};

template <OperandType kType>
using SumOf = typename ElementOf<kType>::Sum;

/// The adjacent results that a thread of a matrix kernel holds. They fill 16 bytes in the operands' type, but a product
/// of bytes is taken to store halves unless it `gives_codes`.
constexpr int result_lanes(int operand_bytes, bool gives_codes) {
  return operand_bytes == 1 && !gives_codes ? 8 : 16 / operand_bytes;
}

/// One instruction of the tensor cores takes this much of K, whatever the type.
constexpr int kMmaKBytes = 32;

}  // namespace steppe
