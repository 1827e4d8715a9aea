// The ways to do without a loop. Each leaves the loop as it is, and returns false, unless it can treat all of it.
#pragma once

#include "passes/loops/counted_loop.h"

namespace steppe {

/// For a body whose shapes are the same in each iteration. It may carry states.
bool split_loop(Rewriter& r, const CountedLoop& loop);
/// For independent iterations of pointwise and indexing work, whose shapes may differ.
bool flatten_loop(Rewriter& r, const CountedLoop& loop);

}  // namespace steppe
