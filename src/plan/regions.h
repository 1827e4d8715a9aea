#pragma once

#include <vector>

#include "plan/plan.h"

namespace steppe {

/// A reduction over a large window of several axes. A GPU's thread spells out one axis, in a loop over the others.
bool is_looped_window(Value value);

/// For each node, whether it is on the way from a Scores to its Attention, which alone can compute it, or
/// belongs likewise to an Iterate or to a prologue.
std::vector<bool> find_unstorable_nodes(const Graph& graph);

/// Whether a matrix kernel can store it in vectors only if its rows are padded, and they are long enough for that.
bool has_long_odd_rows(Value value);
/// The same, where the vectors may repay a further kernel.
bool has_many_odd_rows(Value value);

/// The special kernels, and the anchor and row kernels, each with as many of the nodes that follow as leave it a single
/// result. Only the kind, head, root, reductions, views and members are set.
std::vector<Kernel> grow_regions(const Graph& graph, const std::vector<Values>& users, const Target& target);

}  // namespace steppe
