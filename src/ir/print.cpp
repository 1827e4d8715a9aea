// Expressions and graphs as text.
#include <fmt/format.h>

#include "base/dtype.h"
#include "base/fail.h"
#include "ir/graph.h"

namespace steppe {
namespace {

/// Shared parts make the full text of a deep expression exponentially long, so only this many atoms are spelled out.
constexpr int kMaxAtoms = 48;
constexpr int kMaxDepth = 8;

class ExprPrinter {
 public:
  /// A constant does not know its type, so its reader says whether it holds a float.
  std::string text(const Expr& expr, int depth, bool holds_float = false) {
    if (expr.is_constant())
      return holds_float ? fmt::to_string(as_double(expr.offset())) : fmt::to_string(expr.offset());
    const ExprNode& node = *expr.node();
    if (node.kind == ExprNode::Kind::kSymbol) {
      --atoms_left_;
      return node.name.empty() ? fmt::format("{}{}", expr.has(Origin::kLocal) ? 'i' : 's', node.id)
                               : printable(node.name);
    }
    if (depth > kMaxDepth || --atoms_left_ < 0) return "...";
    if (node.kind == ExprNode::Kind::kSum) return sum_text(node, depth);
    if (node.kind == ExprNode::Kind::kFloorDiv) {
      const std::string dividend = factor_text(node.operands[0], depth + 1);
      return dividend + '/' + factor_text(node.operands[1], depth + 1);
    }
    std::vector<std::string> operands;
    operands.reserve(node.operands.size());
    const bool reads_floats = node.kind == ExprNode::Kind::kApply ? is_float(node.operand_type) : holds_float;
    for (const Expr& operand : node.operands) operands.push_back(text(operand, depth + 1, reads_floats));
    return fmt::format("{}({})", function_name(node), fmt::join(operands, ","));
  }

 private:
  static std::string_view function_name(const ExprNode& atom) {
    using Kind = ExprNode::Kind;
    // clang-format off
    switch (atom.kind) {
      case Kind::kRemainder: return "remainder";
      case Kind::kMin: return "min";
      case Kind::kMax: return "max";
      case Kind::kIsNegative: return "is_negative";
      case Kind::kIsZero: return "is_zero";
      case Kind::kSelect: return "select";
      case Kind::kApply: return name_of(atom.op);
      case Kind::kSum: case Kind::kSymbol: case Kind::kFloorDiv: case Kind::kGroup: break;
    }
    // clang-format on
    return "";
  }

  std::string factor_text(const Expr& expr, int depth) {
    const bool compound = !expr.is_constant() &&
                          (expr.node()->kind == ExprNode::Kind::kSum || expr.node()->kind == ExprNode::Kind::kFloorDiv);
    return compound ? '(' + text(expr, depth) + ')' : text(expr, depth);
  }

  std::string sum_text(const ExprNode& sum, int depth) {
    std::string result;
    for (const Term& term : sum.terms) {
      if (atoms_left_ < 0) return result.empty() ? "..." : result + "+...";
      std::vector<std::string> parts;
      if (term.coefficient != 1 && term.coefficient != -1) parts.push_back(std::to_string(term.coefficient));
      for (const Expr& factor : term.factors) parts.push_back(factor_text(factor, depth + 1));
      const char* sign = term.coefficient == -1 ? "-" : term.coefficient > 0 && !result.empty() ? "+" : "";
      result += fmt::format("{}{}", sign, fmt::join(parts, "*"));
    }
    return sum.offset == 0 ? result : fmt::format("{}{:+}", result, sum.offset);
  }

  int atoms_left_ = kMaxAtoms;
};

std::string primitive_text(const Node& node) {
  if (const auto* map = node.as<prim::Map>()) return std::string(name_of(map->op));
  std::string name(node.traits().name);
  if (const auto* reduce = node.as<prim::Reduce>()) {
    return fmt::format("{}<{} {}>", name, name_of(reduce->op), fmt::join(reduce->axes, ","));
  }
  if (const auto* view = node.as<prim::View>()) {
    std::vector<std::string> axes;
    for (const auto& axis : view->axes) {
      axes.push_back(
          axis.source < 0 ? "_" : fmt::format("{}{}", axis.source, axis.step == 1 ? "" : "*" + to_string(axis.step)));
    }
    return fmt::format("{}<{} from {}>", name, fmt::join(axes, ","), to_string(view->starts));
  }
  if (const auto* check = node.as<prim::Check>()) return fmt::format("{}<{}>", name, check->condition);
  if (const auto* branch = node.as<prim::If>()) return fmt::format("{}<{}>", name, branch->condition);
  if (node.is<prim::Known>() && !is_float(node.dtype)) return name + to_string(node.elements);
  return name;
}

}  // namespace

std::string to_string(const Expr& expr) { return ExprPrinter().text(expr, 0); }
std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ",")); }
std::string describe(Value value) { return fmt::format("{}{}", name_of(value.dtype()), to_string(value.shape())); }
std::string describe(const Source& source) { return printable(source.op_type) + ' ' + quote(source.name); }

std::string fill_placeholders(std::string message, const std::vector<std::string>& texts) {
  std::size_t at = 0;
  for (const std::string& text : texts) {
    at = message.find("{}", at);
    if (at == std::string::npos) break;
    message.replace(at, 2, text);
    at += text.size();
  }
  return message;
}

std::string to_string(const Graph& graph) {
  const std::vector<bool> live = live_nodes(graph);
  std::string result;
  for (const Node& node : graph.nodes) {
    if (!live[node.id]) continue;
    result += fmt::format("%{} {} = {}", node.id, describe(Value(&node)), primitive_text(node));
    for (const Value input : node.inputs) result += fmt::format(" %{}", input->id);
    if (!node.sources.empty()) result += "  # " + describe(graph.sources[node.sources.front()]);
    result += '\n';
  }
  for (const Value output : graph.outputs) result += fmt::format("output %{}\n", output->id);
  return result;
}

}  // namespace steppe
