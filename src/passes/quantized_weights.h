// Finds the codes, scales and zero points in a tensor that dequantises, whichever operator or pass built it.
#pragma once

#include <optional>

#include "ir/accelerator.h"

namespace steppe {

/// (codes - `offset` - zero points) * scales. The tensors have one shape, and the last two may be missing.
struct CodeParts {
  Value codes;
  Value zero_points;
  Value scales;
  int offset = 0;
  int bits = 8;
  /// The codes are uint8 that hold e4m3.
  bool is_float8 = false;
  /// What the file holds them in.
  DType zero_point_type = DType::kUint8;
  DType scale_type = DType::kFloat32;
};

/// The parts of a tensor that is made of 8-bit codes: zero points in int32 and scales in float32. Adds nodes to its
/// graph.
std::optional<CodeParts> split_codes(Value x);
/// False only if one of those parts surely has the same elements all along `axis`.
bool varies_along(Value part, int axis);

/// The parts of a constant matrix, if it is made of integers of 8 bits or fewer. Adds nodes to the weight's graph.
std::optional<QuantizedWeight> as_quantized_weight(Value weight);

/// Whether it is scaled from 8-bit integers, as an activation of a QDQ file is.
bool is_dequantized(Value x);

}  // namespace steppe
