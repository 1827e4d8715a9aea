// The steps that quantised operators share.
#pragma once

#include "onnx/ops/common.h"

namespace steppe::onnx {

/// round(`scaled`) + `zero_point`, saturated to the type of `zero_point`.
Value quantized(Builder& b, Value scaled, Value zero_point);
/// (`x` - `zero_point`) * `scale`, in the arithmetic type of `scale`. The zero point may be null.
Value dequantized(Builder& b, Value x, Value scale, Value zero_point);
/// For each place of `x`, the entry of `parameter` for its block of `block` places along `axis`.
Value per_block(Builder& b, Value parameter, Value x, int axis, std::int64_t block);

}  // namespace steppe::onnx
