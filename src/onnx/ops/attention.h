// The steps that all attention operators share, so that each has the form that `fuse_attention` finds.
// Tensors are [batch, heads, sequence, head size] unless a comment says otherwise.
#pragma once

#include "onnx/ops/common.h"

namespace steppe::onnx {

/// The positive number of heads that the node's `attribute` gives.
std::int64_t head_count(OnnxNode& node, std::string_view attribute);
/// From [batch, sequence, heads * head size].
Value split_heads(Builder& b, Value x, const Dim& heads);
/// The inverse.
Value merge_heads(Builder& b, Value x);

/// q kᵀ in `dtype`, times `scale`, which by default is one over the root of the head size. The keys may have fewer
/// heads than the queries.
Value scaled_scores(Builder& b, Value query, Value key, DType dtype, std::optional<double> scale);
/// `scores` squeezed between -`cap` and `cap`, if that is positive.
Value soft_capped(Builder& b, Value scores, double cap);
/// The sum of `value` by `weights`, in their type. The values may have fewer heads than the weights.
Value weighted_values(Builder& b, Value weights, Value value);

/// Rotates the first pairs of each head, one for each column of `cosines` and `sines` [batch, sequence, pairs].
/// The result is in the arithmetic type of `x`.
Value rotated(Builder& b, Value x, Value cosines, Value sines, bool interleaved);

}  // namespace steppe::onnx
