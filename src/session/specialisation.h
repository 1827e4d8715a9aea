// The way from a model to one plan, and what that plan takes for granted.
#pragma once

#include <vector>

#include "onnx/import.h"
#include "plan/plan.h"

namespace steppe {

/// A file may use one name for extents that can never be equal. Its graph is then possible only without the ties.
std::unique_ptr<Graph> import_tied_if_possible(const onnx::Model& model, onnx::Assumptions assumptions);

/// Imports, optimises and plans.
Plan specialise(const onnx::Model& model, const onnx::Assumptions& assumptions, const Target& target);

/// The axes of a graph's inputs that share a symbol, and so must have one extent.
class Ties {
 public:
  explicit Ties(const Graph& graph);
  bool hold_for(const std::vector<Tensor>& inputs) const;

 private:
  struct Axis {
    int input = 0;
    int axis = 0;
  };
  std::vector<std::pair<Axis, Axis>> pairs_;
};

}  // namespace steppe
