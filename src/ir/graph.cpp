#include "ir/graph.h"

#include <algorithm>
#include <array>

namespace steppe {

const prim::Traits& Node::traits() const {
  return *std::visit([]<class P>(const P&) { return &P::kTraits; }, primitive);
}

void for_each_count(const Expr& expr, const std::function<void(int)>& visit) {
  if (!expr.has(Origin::kCount)) return;
  for_each_symbol(expr, [&](const ExprNode& symbol) {
    if (symbol.origins == static_cast<unsigned>(Origin::kCount)) visit(symbol.id);
  });
}

bool mentions_count(const Expr& expr, const Expr& count) {
  bool found = false;
  for_each_count(expr, [&](int symbol) { found = found || symbol == count.node()->id; });
  return found;
}

std::vector<bool> live_nodes(const Graph& graph) {
  std::vector<bool> is_mentioned(graph.symbol_count);
  std::vector<bool> live(graph.nodes.size());
  for (const Value output : graph.outputs) live[output->id] = true;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const int count = node->defined_count();
    if (node->is<prim::Input>() || node->is_effect() || (count >= 0 && is_mentioned[count])) live[node->id] = true;
    if (!live[node->id]) continue;
    for (const Expr& expr : node->counted) for_each_count(expr, [&](int symbol) { is_mentioned[symbol] = true; });
    for (const Value input : node->inputs) live[input->id] = true;
  }
  return live;
}

std::vector<bool> find_loop_bodies(const Graph& graph) {
  std::vector<bool> is_in_loop;
  int depth = 0;
  for (const Node& node : graph.nodes) {
    if (node.is<prim::Repeat>()) --depth;
    is_in_loop.push_back(depth > 0);
    if (node.is<prim::Loop>()) ++depth;
  }
  return is_in_loop;
}

std::vector<Values> users_of(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph);
  std::vector<Values> users(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (!live[node.id]) continue;
    for (const Value input : node.inputs) {
      Values& list = users[input->id];
      if (list.empty() || list.back() != Value(&node)) list.emplace_back(&node);
    }
  }
  return users;
}

bool names_product(const Source& source) {
  return std::ranges::any_of(std::array{"Conv", "MatMul", "Gemm", "Einsum"},
                             [&](const char* word) { return source.op_type.find(word) != std::string::npos; });
}

std::optional<Bits> uniform_constant(Value value) {
  if (value->elements.empty()) return std::nullopt;
  for (const Expr& element : value->elements) {
    if (element != value->elements.front()) return std::nullopt;
  }
  return value->elements.front().constant();
}

}  // namespace steppe
