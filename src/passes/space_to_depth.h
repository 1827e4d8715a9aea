// A network's first convolution has a stride of 2 and three channels, which fill little of a vector of 16 bytes. Each
// square of four pixels can be one pixel with four times the channels instead.
#pragma once

#include <optional>

#include "ir/builder.h"

namespace steppe {

struct ConvOfSquares {
  Value x;
  Value weight;
  prim::Conv conv;
};

/// The same convolution with a stride of 1 and no padding, if it has two axes, odd taps, strides of 2, and at most a
/// quarter of `lanes` channels. The new one has `lanes`.
std::optional<ConvOfSquares> space_to_depth(Value x, Value weight, const prim::Conv& conv, std::int64_t lanes);

}  // namespace steppe
