#pragma once

#include <vector>

#include "passes/loops/iterations.h"

namespace steppe {

/// Rebuilds the nodes of a loop's body for all iterations at once, with those as a new first axis. It throws
/// `NotBatchable` for what it cannot rebuild.
class Batcher {
 public:
  Batcher(Builder& b, Iterations& iterations) : b_(b), iterations_(iterations) {}

  /// A tensor of the new graph, and whether it has the axis of the iterations.
  struct Tensor {
    Value value;
    bool is_batched = false;
  };

  /// `node` has its inputs' shapes and its expressions in the new graph's terms, but `inputs` stand for its inputs.
  /// With `in_registers`, the result is made only of what a `prim::Iterate` can compute.
  Value batch(const Node& node, const std::vector<Tensor>& inputs, bool in_registers);
  /// With the first axis, which has extent 1 if the tensor is the same in each iteration.
  static Value lifted(const Tensor& x);
  /// With the first axis at its full extent.
  Value spread(const Tensor& x);
  Shape batched(Shape shape) const;

 private:
  Value batch_known(const Node& node);
  Value batch_view(const Node& node, const Tensor& x);
  Value gather_view(const Node& node, const Tensor& x);
  Value gather(const Tensor& data, Values indices, std::vector<bool> checked, const Shape& shape);
  Value multiply(const Node& node, const Tensor& a, const Tensor& b, bool in_registers);

  Builder& b_;
  Iterations& iterations_;
};

}  // namespace steppe
