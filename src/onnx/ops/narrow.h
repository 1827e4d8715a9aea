// Tensors of narrow types: from codes to numbers and back, and rounding.
#pragma once

#include "onnx/ops/common.h"

namespace steppe::onnx {

struct TensorProto;

/// An initializer or a Constant's value, of any type that Steppe has.
OnnxValue constant_from(Builder& b, const TensorProto& proto);

/// The codes of `bits` each that the last axis of the uint8 `bytes` holds, the lowest bits first: the first `count`.
Value unpacked_codes(Builder& b, Value bytes, int bits, const Dim& count);
/// The numbers that uint8 `codes` stand for, in the type's carrier. Bits beyond the type's are ignored.
Value decode_narrow(Builder& b, Value codes, const NarrowType& type);
/// The inverse.
Value encode_narrow(Builder& b, Value numbers, const NarrowType& type);

/// `x` as Cast converts it, by the node's `saturate` and `round_mode`.
OnnxValue cast_to_narrow(Builder& b, OnnxNode& node, Value x, const NarrowType& type);

}  // namespace steppe::onnx
