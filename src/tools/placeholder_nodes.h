// Nodes that stand in for those of a subgraph that are certain to fail. ONNX Runtime infers the shapes of every
// subgraph when it loads a file, and refuses the file if one is impossible, even in a branch that no run takes.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "steppe/tensor.h"

namespace steppe {

/// The NodeProtos that give `output`, and fail whenever they run. `trigger` names a value with one element that is not
/// constant, which keeps an engine from running them at load.
std::vector<std::string> failing_nodes(const std::string& output, DType dtype, std::vector<std::int64_t> shape,
                                       const std::string& trigger);

/// A NodeProto that gives `output` as a constant of `rank`, for a branch that is never taken.
std::string unused_constant(const std::string& output, DType dtype, std::size_t rank);

}  // namespace steppe
