// The scale and zero point that dynamic quantisation takes from a tensor's least and greatest elements.
#pragma once

#include <optional>
#include <vector>

#include "passes/rewriter.h"

namespace steppe {

struct DynamicRange {
  Value x;
  /// These have rank 0, and the range includes zero.
  Value low;
  Value high;
  Value scale;
};

std::optional<DynamicRange> as_dynamic_range(Value zero_point);

/// The reduction, if `value` is the lesser of zero and a whole tensor's least element.
Value clipped_minimum(Value value);

/// For each node, whether its operations alone keep it from being negative, as after a ReLU.
std::vector<bool> find_never_negative(const Graph& graph);

/// Where `scale` is a range's, computes it and the zero point in two kernels: one finds both ends for each chunk of the
/// tensor, and the other does the rest. Returns the scale, and settles the zero point.
Value reduce_range_in_chunks(Rewriter& r, Value scale, std::int64_t chunk);

}  // namespace steppe
