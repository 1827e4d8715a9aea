#include "session/specialisation.h"

#include <algorithm>
#include <unordered_map>

#include "base/interrupt.h"
#include "cpu/executable.h"
#include "onnx/model.h"
#include "passes/exact_products.h"
#include "passes/passes.h"
#include "session/kept_nodes.h"

namespace steppe {
namespace {

std::string_view first_line(std::string_view text) { return text.substr(0, text.find('\n')); }

}  // namespace

std::unique_ptr<Graph> import_tied_if_possible(const onnx::Model& model, onnx::Assumptions assumptions) {
  try {
    return onnx::import_graph(model, assumptions);
  } catch (const Error& tied) {
    if (tied.kind() != ErrorKind::kInvalidModel || !assumptions.tie_named_dimensions) throw;
    assumptions.tie_named_dimensions = false;
    try {
      return onnx::import_graph(model, assumptions);
    } catch (const Error& untied) {
      // Of two reports of one fault, the first has the file's own names for the extents.
      throw Error(first_line(untied.what()) == first_line(tied.what()) ? tied : untied);
    }
  }
}

Plan specialise(const onnx::Model& model, const onnx::Assumptions& assumptions, const Target& target) {
  model.storage.require_unchanged();
  std::unique_ptr<Graph> graph;
  with_wrapped_interrupts([&] { graph = import_tied_if_possible(model, assumptions); });
  Target own = target;
  own.may_assume = assumptions.regular_shapes;
  own.byte_convs_saturate = !target.is_gpu() && cpu::byte_convs_saturate();
  own.byte_matmuls_saturate = !target.is_gpu() && cpu::byte_matmuls_saturate();
  own.source_precisions = source_precisions(model, *graph, target);
  keep_coordinates_exact(*graph, own);
  return make_plan(optimize(std::move(graph), own), own);
}

Ties::Ties(const Graph& graph) {
  std::unordered_map<Dim, Axis> first_with;
  for (int input = 0; input < graph.inputs.size(); ++input) {
    for (int axis = 0; axis < graph.inputs[input].rank(); ++axis) {
      const Dim& dim = graph.inputs[input].dim(axis);
      if (dim.is_constant()) continue;
      const auto [first, is_new] = first_with.emplace(dim, Axis{input, axis});
      if (!is_new) pairs_.emplace_back(first->second, Axis{input, axis});
    }
  }
}

bool Ties::hold_for(const std::vector<Tensor>& inputs) const {
  const auto extent = [&](const Axis& at) { return inputs[at.input].shape()[at.axis]; };
  return std::ranges::all_of(pairs_, [&](const auto& pair) { return extent(pair.first) == extent(pair.second); });
}

}  // namespace steppe
