#pragma once

#include <memory>

#include "plan/executable.h"

namespace steppe::cpu {

/// Runs the plan's setup steps. `threads` is at least 1.
OrReplan<std::unique_ptr<Executable>> make_executable(Plan plan, int threads);

/// "conv", "row" and so on, as a GPU's kernels are called.
const char* kind_of(const Kernel& kernel);

// See the fields of `Target` with these names.
bool byte_convs_saturate();
bool byte_matmuls_saturate();

}  // namespace steppe::cpu
