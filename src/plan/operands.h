// What anchors ask of the tensors that they read from memory themselves, and which tensors may be halves.
#pragma once

#include <optional>
#include <vector>

#include "plan/plan.h"

namespace steppe {

/// Whether the anchor reads this input from memory at plain strides. Its other inputs are fused code.
bool reads_directly(Value anchor, int input, const Target& target);
/// The type in which the anchor multiplies.
DType operand_type(Value anchor, const Target& target);
/// Where the anchor finds its input when `base`, which that is a view of, lies at `placement`; nothing if it cannot use
/// that.
std::optional<Placement> operand_placement(Value anchor, int input, Value base, const Placement& placement,
                                           const Target& target);

/// The type in which the precision may store a float32 tensor.
DType narrow_type(const Target& target);
/// For each node, whether it may be stored so.
std::vector<bool> find_narrowable(const Graph& graph, const std::vector<Values>& users, const Target& target);

}  // namespace steppe
