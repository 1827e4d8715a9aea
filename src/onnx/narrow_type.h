// The element types of 8 bits or fewer that no kernel computes in: int4, the 8-bit floats and their kin.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "steppe/tensor.h"

namespace steppe::onnx {

struct NarrowType {
  enum class Kind : std::uint8_t {
    kUnsigned,
    kSigned,
    kIeee,          ///< The top exponent is for the infinities and NaN.
    kFinite,        ///< "fn": no infinities. At 8 bits, the top code of each sign is NaN.
    kUnsignedZero,  ///< "fnuz": no infinities, and the code of minus zero is NaN.
    kPowerOfTwo,    ///< Only an exponent. The top code is NaN.
  };

  bool is_integer() const { return kind == Kind::kUnsigned || kind == Kind::kSigned; }
  /// The type in which a graph holds the numbers, all of them exactly.
  DType carrier() const {
    return kind == Kind::kUnsigned ? DType::kUint8 : kind == Kind::kSigned ? DType::kInt8 : DType::kFloat32;
  }
  /// The number that each code stands for.
  std::vector<float> numbers() const;
  /// The least and greatest finite numbers.
  double lowest() const;
  double highest() const;

  std::int64_t element_type = 0;  ///< Its value in TensorProto.DataType.
  int bits = 8;
  Kind kind = Kind::kUnsigned;
  int mantissa_bits = 0;
  int exponent_bias = 0;
};

/// Null for any other value of TensorProto.DataType.
const NarrowType* narrow_type_of(std::int64_t element_type);

}  // namespace steppe::onnx
