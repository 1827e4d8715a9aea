#pragma once

#include <memory>

#include "plan/executable.h"

namespace steppe::cpu {

/// Runs the plan's setup steps. `threads` is at least 1.
OrReplan<std::unique_ptr<Executable>> make_executable(Plan plan, int threads);

/// "conv", "row" and so on, as a GPU's kernels are called.
const char* kind_of(const Kernel& kernel);

/// See `Target::saturates_byte_pairs`.
bool saturates_byte_pairs();

}  // namespace steppe::cpu
