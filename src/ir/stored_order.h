// Layout. Every stored tensor is row-major, and a transposed tensor is a View of one. The builder applies each
// operation to the operand's axes in the order in which they are stored, and transposes the result back. So
// transposes sink through the graph until they cancel, and a convolution's channels stay last.
#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"

namespace steppe {

/// The axes of `x` from outermost to innermost in memory, unless that is their own order.
std::optional<Axes> stored_order(Value x);

/// Whether it could be an attention's scores: a few maps of a stack of products of two computed operands.
bool are_scores(Value x);

/// The stored order of the operand that should decide it: the latest that is computed in a run and has all of `shape`.
/// Scores come first, since attention is fused only if their heads stay outside their matrices.
std::optional<Axes> leading_order(const Values& operands, const Shape& shape);

template <class T>
std::vector<T> permuted(const std::vector<T>& items, const Axes& permutation) {
  std::vector<T> result;
  result.reserve(items.size());
  for (const int axis : permutation) result.push_back(items[axis]);
  return result;
}

/// Runs of axes with equal products on the two sides of a reshape. Axes of extent 1 belong to none.
struct AxisGroup {
  Axes from;
  Axes to;
};
std::vector<AxisGroup> group_axes(const Shape& from, const Shape& to);

}  // namespace steppe
