// When 32-bit indices do not serve, although every stored tensor is small enough for them.
#pragma once

#include <cstdint>
#include <vector>

#include "plan/walk.h"

namespace steppe {

/// A kernel's last block may count past the end of a tensor, so this stops short of 2^31.
constexpr std::int64_t kMaxNarrowElements = (std::int64_t{1} << 31) - (1 << 24);

/// The lengths that the kernel's indices run over, where those might be too long for the plan. A tensor that is never
/// stored may be of any size, so long as no one index spans it, as one does in a reshape or a reduction.
std::vector<Expr> doubtful_index_ranges(const Plan& plan, const Kernel& kernel);

/// Whether 32-bit indices span each of them in this run.
bool fit_narrow_indices(const std::vector<Slot>& ranges, ShapeValues& values);

}  // namespace steppe
