// Finds the codes, scales and zero points in a constant that dequantises, whichever operator or pass built it.
#pragma once

#include <optional>

#include "ir/accelerator.h"

namespace steppe {

/// The parts of a constant matrix, if it is made of integers of 8 bits or fewer. Adds nodes to the weight's graph.
std::optional<QuantizedWeight> as_quantized_weight(Value weight);

/// Whether it is scaled from 8-bit integers, as an activation of a QDQ file is.
bool is_dequantized(Value x);

}  // namespace steppe
