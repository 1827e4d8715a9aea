#include "plan/iterated_nodes.h"

#include <algorithm>
#include <unordered_set>

namespace steppe {
namespace {

/// Whether it is a View that broadcasts, or that slides a window.
bool may_repeat_elements(const Node& node) {
  const auto* view = node.as<prim::View>();
  std::unordered_set<int> sources;
  for (std::size_t axis = 0; view != nullptr && axis < node.shape.size(); ++axis) {
    const auto& [source, step] = view->axes[axis];
    if (node.shape[axis] != 1 && (source < 0 || !step.is_constant() || !sources.insert(source).second)) return true;
  }
  return false;
}

}  // namespace

std::vector<bool> find_iterated_nodes(const Graph& graph) {
  std::vector<bool> found(graph.nodes.size());
  std::vector<bool> is_outer_product(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    const bool follows = std::ranges::any_of(node.inputs, [&](Value input) { return found[input->id]; });
    found[node.id] = node.is<prim::State>() || (follows && node.is_in(Category::kFusible));
    if (node.is<prim::Map>()) {
      is_outer_product[node.id] = std::ranges::all_of(
          node.inputs, [&](Value input) { return input.shape() != node.shape || is_outer_product[input->id]; });
    } else if (node.is<prim::View, prim::Reshape>()) {
      is_outer_product[node.id] = is_outer_product[node.inputs[0]->id] || may_repeat_elements(node);
    }
  }
  const std::vector<bool> live = live_nodes(graph);
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (!live[node->id] || (!found[node->id] && !node->is<prim::Iterate>()) || node->is<prim::State>()) continue;
    for (const Value input : node->inputs) {
      if (is_outer_product[input->id] && input->scope == node->scope) found[input->id] = true;
    }
  }
  return found;
}

}  // namespace steppe
