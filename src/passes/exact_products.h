#pragma once

#include "ir/graph.h"
#include "ir/target.h"

namespace steppe {

/// Keeps in float32 the products and convolutions of a freshly imported graph whose operands are coordinates, indices
/// or positions. Tensor cores keep 11 bits of an operand, so they would turn position 4,097 into 4,096.
void keep_coordinates_exact(const Graph& graph, Target& target);

}  // namespace steppe
