// The wgmma kernel's cost model: a weighted sum of terms, fitted to measurements by `bench/fit_tiles.py`.
#pragma once

#include <string>

#include "cuda/kernels/matmul/sm90/schedule.h"

namespace steppe::cuda::sm90 {

/// In microseconds, less what all schedules of the problem have in common.
double cost_of(const ProblemShape& shape, const Sm90Tile& tile, const Schedule& schedule, const Card& card);

/// "problem | schedule | terms", as `bench/fit_tiles.py` reads it from a trace.
std::string describe(const ProblemShape& shape, const Sm90Tile& tile, const Schedule& schedule, const Card& card);

}  // namespace steppe::cuda::sm90
