// What the planner and a GPU's code generator agree on for the special kernels.
#pragma once

#include "ir/graph.h"

namespace steppe {

inline bool is_special(Value value) {
  return value->is<prim::Sort, prim::Compact, prim::Suppress, prim::RoiAlign, prim::Recurrence>();
}

/// A sort orders runs of this length, and then in each phase merges this many into one.
constexpr int kSortRun = 1024;
constexpr int kSortFanIn = 8;
constexpr int kMaxCompactBlocks = 1024;

/// For a Suppress: the candidates of each class whose overlaps go in a table. A multiple of 1024, up to 8192.
Expr tabled_boxes(Value suppress);
/// The most launches that it takes on a GPU.
int phases_of(Value special);
/// The bytes that they share.
Expr scratch_bytes(Value special);

}  // namespace steppe
