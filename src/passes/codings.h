// Recognises the maps that turn floats into 8-bit codes and back, whichever operator built them.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace steppe {

/// A uint8 code is this much greater than the int8 code for the same number.
constexpr int kHalfRange = 128;

/// The operands of round(x / scale) + zero point. The last two may be missing, and fp8 has no zero point.
struct Quantization {
  Value x;
  Value scale;
  Value zero_point;
};

/// Nothing for a map to integer codes whose operand has not been rounded first.
std::optional<Quantization> as_quantization(Value value);

/// One positive scale and one zero point for a whole tensor.
struct Coding {
  /// kToInt8, kToUint8 or kToFloat8.
  MapOp op = MapOp::kToInt8;
  double scale = 1;
  int zero_point = 0;

  DType dtype() const { return result_type(op, DType::kFloat32); }
  bool is_integer() const { return op != MapOp::kToFloat8; }
  /// The least and greatest numbers that the codes stand for, in steps.
  double least_steps() const;
  double most_steps() const;

  bool operator==(const Coding&) const = default;
};

struct Coded {
  /// The floats that are quantised, or the codes that are dequantised.
  Value from;
  Coding coding;
};

// These look past a cast between float types, which lies outside the arithmetic in a file of halves.
std::optional<Coded> as_static_quantization(Value value);
std::optional<Coded> as_static_dequantization(Value value);

/// For each node, whether it is one that `starts` picks, or depends on one.
std::vector<bool> find_followers(const Graph& graph, bool (*starts)(Value));

/// The number that fills a constant.
std::optional<double> uniform_number(Value x);

}  // namespace steppe
