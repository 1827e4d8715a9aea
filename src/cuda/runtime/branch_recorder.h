#pragma once

#include <optional>

#include "cuda/runtime/launcher.h"

namespace steppe::cuda {

/// Records the run that `context` has just launched, with both branches of each If whose condition is on the GPU, for a
/// graph with conditional nodes. It launches nothing. Returns nothing if these shapes can have no such graph.
/// `options.record` is not used.
std::optional<Recording> record_both_branches(ExecutionContext& context, LaunchOptions options);

}  // namespace steppe::cuda
