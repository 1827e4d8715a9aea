#pragma once

#include <functional>
#include <unordered_map>

#include "ir/builder.h"

namespace steppe {

/// Rebuilds the elements of a loop's tensors as formulas of their indices. An index is an int64 tensor with the
/// iterations as its first axis, so no tensor is made whose shape changes with the iteration. It throws `NotBatchable`
/// for a node that is not pointwise or indexing.
class Sampler {
 public:
  /// What the nodes of the old graph mean in the new one.
  struct Body {
    /// The tensor of a node that no iteration changes and that is not to be rebuilt, or null.
    std::function<Value(Value)> outside;
    /// An expression in the new graph's terms.
    std::function<Expr(const Expr&)> settle;
    /// A settled expression in each iteration, as a tensor [iterations] or [1].
    std::function<Value(const Expr&, DType)> tensor_of;
  };

  /// All indices and results have `rank` axes, and broadcast against each other.
  Sampler(Builder& b, Body body, int rank) : b_(b), body_(std::move(body)), rank_(rank) {}

  /// The elements of `old` at `index`. One that is out of range gives any value, but reads nothing that it should not.
  Value at(Value old, Values index);
  /// The same for a tensor of the new graph.
  Value load(Value tensor, Values index);
  /// An expression of the old graph.
  Value scalar(const Expr& expr, DType dtype = DType::kInt64);

 private:
  Value compute(Value old, const Values& index);
  Value compute_known(Value old, const Values& index);
  Value compute_view(Value old, const Values& index);
  Value compute_reshape(Value old, const Values& index);
  Value compute_pad(Value old, const Values& index);
  Value compute_concat(Value old, const Values& index);
  Value compute_gather(Value old, const Values& index);
  Value offset_of(const Shape& shape, const Values& index);
  Value choose(Value condition, Value if_true, Value if_false);
  Value add_broadcast(Primitive primitive, Values inputs, std::size_t first_broadcast, DType dtype);

  Builder& b_;
  Body body_;
  int rank_;
  std::unordered_map<Digest, Value> samples_;
};

}  // namespace steppe
