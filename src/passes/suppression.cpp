// Exporters give NonMaxSuppression no limit and slice its result. The slice's demand travels back to it.
#include <algorithm>

#include "passes/rewriter.h"

namespace steppe {
namespace {

constexpr std::int64_t kAll = std::numeric_limits<std::int64_t>::max();

/// Whether `expr` is the count, or does not depend on it, or is a choice between such.
bool only_passes_on(const Expr& expr, const Expr& count) {
  if (expr == count || !mentions_count(expr, count)) return true;
  const std::vector<Expr>& operands = expr.node()->operands;
  return expr.node()->kind == ExprNode::Kind::kSelect && !mentions_count(operands[0], count) &&
         only_passes_on(operands[1], count) && only_passes_on(operands[2], count);
}

/// The count from which on `expr` no longer changes.
std::int64_t saturation(const Expr& expr, const Expr& count) {
  if (!mentions_count(expr, count)) return 0;
  if (expr == count) return kAll;
  const ExprNode& node = *expr.node();
  for (int side = 0; node.kind == ExprNode::Kind::kMin && side < 2; ++side) {
    const Expr& cap = node.operands[side];
    if (cap.is_constant() && only_passes_on(node.operands[1 - side], count)) return cap.offset();
  }
  std::int64_t most = 0;
  for (const Expr& operand : node.operands) most = std::max(most, saturation(operand, count));
  for (const Term& term : node.terms) {
    for (const Expr& factor : term.factors) most = std::max(most, saturation(factor, count));
  }
  return most;
}

/// How many of its rows a user of the result may read.
std::int64_t rows_read(Value user) {
  const auto* view = user->as<prim::View>();
  if (view == nullptr || view->starts[0] != 0) return kAll;
  std::int64_t rows = 1;
  for (int axis = 0; axis < user.rank(); ++axis) {
    if (view->axes[axis].source != 0) continue;
    if (view->axes[axis].step != 1 || rows != 1) return kAll;
    rows = user.dim(axis).range().high;
  }
  return rows;
}

std::int64_t demand(const Rewriter& r, const std::vector<bool>& live, Value result) {
  const Graph& graph = *result->graph;
  if (std::ranges::count(graph.outputs, result) != 0) return kAll;
  std::int64_t most = 0;
  for (const Value user : r.users(result)) most = std::max(most, rows_read(user));
  for (const Node& node : graph.nodes) {
    if (!live[node.id] || node.id == result->id) continue;
    for (const Expr& expr : node.counted) most = std::max(most, saturation(expr, result.dim(0)));
  }
  return most;
}

}  // namespace

std::unique_ptr<Graph> limit_suppression(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  const std::vector<bool> live = live_nodes(graph);
  return r.apply([&](Value value) {
    const auto* suppress = value->as<prim::Suppress>();
    if (suppress == nullptr) return Value();
    Values inputs;
    for (const Value input : value->inputs) inputs.push_back(r[input]);
    return r.builder().add(prim::Suppress{min(suppress->limit, demand(r, live, value))}, inputs, value.dtype(),
                           value.shape());
  });
}

}  // namespace steppe
