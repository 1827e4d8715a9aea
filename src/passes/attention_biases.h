#pragma once

#include <vector>

#include "passes/attention_masks.h"

namespace steppe {

/// Sets `is_bias` on the step that adds a table with a matrix for each head, if the steps before it only add too.
void mark_bias(Rewriter& rewriter, std::vector<ScoreStep>& steps, const Shape& shape);

/// The attention's bias operand, from the marked step. `batch` is the scores' batch axes, regrouped. It is ordinary
/// nodes, so layers that share a bias share its copy, and that of a constant is made at load.
Value bias_operand(Rewriter& rewriter, const ScoreStep& step, const Shape& batch);

}  // namespace steppe
