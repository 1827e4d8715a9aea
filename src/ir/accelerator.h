#pragma once

#include <string>

#include "ir/byte_products.h"
#include "ir/graph.h"
#include "steppe/session.h"

namespace steppe {

/// How a written kernel wants one of its inputs in memory.
struct OperandLayout {
  /// The kernel reads it at plain strides, with its last axis contiguous. Otherwise generated code computes it.
  bool is_direct = false;
  /// It must be row-major, with no gaps.
  bool is_dense = false;
  /// Its other strides must be positive.
  bool steps_forward = false;
  /// They may be 0, but must not be negative for certain.
  bool avoids_flips = false;
  /// Its start and its other strides must be multiples of this.
  int alignment_bytes = 1;
};

/// A convolution or a product that `lower_matrices` offers to an accelerator. The operands are in the new graph.
struct MatrixWork {
  Value x;
  Value weight;
  Shape shape;  ///< Of the result.
  Precision precision = Precision::kFp32;
  /// The maps after it end in a tensor of 8-bit codes. This is only a hint for the order of the weight's columns.
  bool gives_codes = false;
  /// See `prim::PackedConv`. Only `lower_conv` takes one.
  Value prologue;
};

/// What would be a `prim::Depthwise`. The filters and the weight lie as a Conv's do, and a max pool has no filters.
struct DepthwiseWork {
  prim::Depthwise primitive;
  Value x;
  Value filters;
  Value weight;
  Value inner;
  Shape shape;  ///< Of the result.
  Precision precision = Precision::kFp32;
};

/// A weight [k, n] that is (codes - zero points) * scales. Each part has the weight's shape, and is computed only where
/// it is read.
struct QuantizedWeight {
  /// uint8, below 2 ^ `bits`.
  Value codes;
  /// These two have one float type.
  Value scales;
  Value zero_points;
  int bits = 8;
  /// Scales and zero points change along k only at multiples of this. With 0, they never do.
  std::int64_t block = 0;
  /// If all zero points are this one.
  std::optional<int> zero_point;
  bool has_integer_zero_points = true;
};

/// All that the passes and the planner may ask of a GPU. The answers come from its tables and its kernel families.
class Accelerator {
 public:
  virtual ~Accelerator() = default;

  /// The chip, as the command line names it.
  virtual std::string name() const = 0;

  /// Whether its matrix kernels take tensors of this type as they are.
  virtual bool multiplies(DType dtype) const = 0;
  /// Whether they take 8-bit operands of this kind, in any shape.
  virtual bool multiplies(ByteProduct kind) const = 0;
  /// The type in which they read the operands of a product of `dtype`.
  virtual DType operand_dtype(DType dtype, Precision precision) const = 0;
  /// Whether it has a kernel for a `prim::Attention` with heads of this size.
  virtual bool fuses_attention(DType dtype, Precision precision, const Dim& head_size, const Dim& value_size) const = 0;

  /// The convolution with its weight packed, or nothing if no family takes it as a convolution.
  virtual Value lower_conv(const MatrixWork& work, const prim::Conv& conv) const = 0;
  /// The product, with a constant weight laid out for its kernel. Unless `may_store_x`, the first operand stays a view.
  virtual Value lower_matmul(const MatrixWork& work, const prim::MatMul& product, bool may_store_x) const = 0;
  /// The product with a weight that stays quantised, or nothing if no family takes it.
  virtual Value lower_quantized_matmul(const MatrixWork& work, const QuantizedWeight& weight) const = 0;

  /// The node, or nothing if its layers are better left to kernels of their own.
  virtual Value lower_depthwise(const DepthwiseWork& work) const = 0;

  // For an anchor or a special node:
  virtual OperandLayout layout_of(const Node& head, int input) const = 0;
  /// The most launches that its kernel takes.
  virtual int launches_of(const Node& head) const = 0;
  /// The memory that they share.
  virtual Expr scratch_bytes(const Node& head) const = 0;
};

}  // namespace steppe
