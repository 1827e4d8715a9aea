#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "ir/graph.h"

namespace steppe {

/// How threads share the states of a `prim::Iterate`, so that each keeps its part in registers from step to step.
///
/// An axis along which every node is pointwise belongs to the grid, and each item of the grid has a team of `lanes`
/// threads. One axis that is only reduced may be split among the team. Each thread has the whole of any other axis.
struct StateLayout {
  static constexpr int kWhole = -1;
  static constexpr int kSplit = -2;

  Shape grid;
  int lanes = 1;
  /// For each node that depends on a State: what becomes of each axis. That is its place in the grid, `kWhole` or
  /// `kSplit`. The entry for the steps means nothing.
  std::unordered_map<Value, std::vector<int>> roles;
};

/// Nothing if a thread's part would not fit its registers. `results` are the stored operands, and the kept States.
std::optional<StateLayout> find_state_layout(const Values& states, const Values& nexts, const Values& results);

}  // namespace steppe
