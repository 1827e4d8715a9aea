#pragma once

#include <optional>

#include "plan/fused_code.h"

namespace steppe::cuda {

/// An element kernel that reads along other axes than it writes. Each thread then takes a small tile, so that a warp
/// uses whole sectors of memory on both sides.
struct Transposition {
  Shape before;
  /// The axes that are contiguous in the source.
  Shape read;
  Shape between;
  Dim written;

  /// A thread stores vectors of `lanes` elements.
  Dim threads(int lanes) const;
  /// The tile of the thread whose number is the writer's first argument.
  Points points(ProgramWriter& writer, int lanes) const;
};

std::optional<Transposition> find_transposition(const Plan& plan, const Kernel& kernel);

}  // namespace steppe::cuda
