// One convolution or matrix product. Nothing can interrupt its call, so a long one is cut into pieces.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "ir/graph.h"

namespace steppe::cpu {

/// The extents of a convolution, whose channels are last, or of a matrix product.
struct MatrixProblem {
  std::vector<std::int64_t> input;
  std::vector<std::int64_t> weight;
  std::vector<std::int64_t> output;
  std::vector<std::int64_t> before;
  std::vector<std::int64_t> after;
  int threads = 1;
  /// The weight is the same in every call, so it is worth keeping in oneDNN's layout.
  bool weight_is_constant = false;

  bool operator==(const MatrixProblem&) const = default;
};

/// A matrix product, as `count` products of [rows, depth] by [depth, columns].
struct MatrixBatch {
  std::int64_t count = 1;
  std::int64_t rows = 0;
  std::int64_t depth = 0;
  std::int64_t columns = 0;
};

/// The weight is not empty.
MatrixBatch batch_of(const MatrixProblem& problem);

/// Sums are float32 or int32.
constexpr int kSumBytes = 4;

/// A problem, and where its operands start.
struct MatrixCall {
  MatrixProblem problem;
  std::byte* input = nullptr;
  std::byte* weight = nullptr;
  std::byte* output = nullptr;
  /// Of an element of either operand: float32, or uint8 by int8.
  int operand_bytes = sizeof(float);
};

/// The elements in all axes but the last `dropped`.
std::int64_t size_of_axes(const std::vector<std::int64_t>& extents, std::size_t dropped = 0);

/// Two calls that do the work of `call`, if that would take over about 0.2 s and can be cut. `conv` is null for a
/// product. No operand is empty.
std::optional<std::array<MatrixCall, 2>> halve_if_long(const MatrixCall& call, const prim::Conv* conv);

}  // namespace steppe::cpu
