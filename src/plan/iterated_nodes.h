#pragma once

#include <vector>

#include "ir/graph.h"

namespace steppe {

/// For each node, whether a `prim::Iterate` must compute it in place: it depends on a State, or it is an outer product
/// that would be many times the size of the loop's inputs if it were stored for all steps.
std::vector<bool> find_iterated_nodes(const Graph& graph);

}  // namespace steppe
