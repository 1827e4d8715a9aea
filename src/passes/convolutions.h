// What the passes that put several layers into one kernel ask of convolutions.
#pragma once

#include <optional>

#include "passes/rewriter.h"

namespace steppe {

/// A Conv of a run's values with a constant weight of floats.
bool is_layer(Value value);
/// Such a Conv with one tap, one group and no padding. It may have strides.
bool is_pointwise(Value value);
/// The same, with no stride.
bool keeps_pixels(Value x);
/// A constant that varies along the last axis at most.
bool is_per_channel(Value value);
/// Whether one kernel can compute all of these in the precision that each needs.
bool have_one_precision(const Rewriter& r, const Values& values);
/// An anchor and the maps after it, in order. They read nothing else but a constant for each channel, and nothing else
/// reads any but the last.
std::optional<Values> chain_to(Value last, const Rewriter& r, const Graph& graph);

}  // namespace steppe
