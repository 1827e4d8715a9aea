#pragma once

#include <array>
#include <vector>

#include "profile/summary/summary.h"

namespace steppe::profiling {

/// Kernels of two profiles that do the same work. A side is empty if the work is new or gone.
struct Match {
  std::array<std::vector<int>, 2> sides;  ///< Before and after, each the costliest first.

  bool is_paired() const { return !sides[0].empty() && !sides[1].empty(); }
};

/// Puts every kernel that ran in exactly one match, through renaming and different fusion.
std::vector<Match> match_kernels(const Summary& before, const Summary& after);

}  // namespace steppe::profiling
