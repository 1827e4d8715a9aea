#pragma once

#include <vector>

#include "passes/rewriter.h"

namespace steppe {

/// A tile or two holds so many keys, which leaves a mask's blocks little to skip.
constexpr int kFewKeys = 128;

/// A map of the old graph on the way from q kᵀ to the softmax.
struct ScoreStep {
  Value map;
  int place = 0;  ///< Of the scores, among its inputs.
  /// It sees the keys as rows, which the builder prefers if an operand is stored that way.
  bool is_transposed = false;
  /// What it adds is the attention's bias operand, and no part of the score function.
  bool is_bias = false;

  Value scores() const { return map->inputs[place]; }
  /// What an input has become in the new graph, with the queries as rows.
  Value operand(Rewriter& rewriter, Value input) const {
    return is_transposed ? rewriter.builder().move_axis(rewriter[input], input.rank() - 1, input.rank() - 2)
                         : rewriter[input];
  }
  Shape shape() const {
    Shape shape = map.shape();
    if (is_transposed) std::swap(shape.rbegin()[0], shape.rbegin()[1]);
    return shape;
  }
};

/// While it lives, new nodes are credited to these ONNX nodes alone. Layers that share a mask share the work on it,
/// which would otherwise list the nodes of them all.
class ScopedSources {
 public:
  ScopedSources(Rewriter& rewriter, std::vector<int> sources) : rewriter_(rewriter) {
    rewriter.builder().set_sources(std::move(sources));
  }
  ScopedSources(const ScopedSources&) = delete;
  ScopedSources& operator=(const ScopedSources&) = delete;
  ~ScopedSources() { rewriter_.absorb({}); }

 private:
  Rewriter& rewriter_;
};

/// The ONNX node that makes a mask or a bias, or for an input the first that reads it.
std::vector<int> origin_of(const Rewriter& rewriter, Value mask);

/// The `kBlocks` of an attention whose scores have this `shape` and pass through `steps`, or nothing if they apply no
/// mask that is worth it. `batch` is their batch axes, regrouped. Sets what `attention` says of its mask.
///
/// The blocks are ordinary nodes, so layers that share a mask share them, and those of a constant mask are computed at
/// load.
Value classify_blocks(Rewriter& rewriter, const std::vector<ScoreStep>& steps, const Shape& shape, const Shape& batch,
                      prim::Attention& attention);

}  // namespace steppe
