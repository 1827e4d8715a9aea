#include "ir/substitution.h"

#include <algorithm>

#include "base/fail.h"
#include "base/overloaded.h"

namespace steppe {

void Substitution::define(const Expr& symbol, const Expr& value) {
  definitions_[symbol] = value;
  results_.clear();
  is_affected_.clear();
}

bool Substitution::affects(const Expr& expr) {
  if (definitions_.empty() || expr.is_constant()) return false;
  if (const auto found = is_affected_.find(expr); found != is_affected_.end()) return found->second;
  const ExprNode& node = *expr.node();
  const auto any = [&](const std::vector<Expr>& parts) {
    return std::ranges::any_of(parts, [&](const Expr& part) { return affects(part); });
  };
  const bool is_affected = definitions_.contains(expr) || any(node.operands) ||
                           (node.extent && affects(*node.extent)) ||
                           std::ranges::any_of(node.terms, any, &Term::factors);
  return is_affected_[expr] = is_affected;
}

Expr Substitution::operator()(const Expr& expr) {
  if (!affects(expr)) return expr;
  if (const auto found = definitions_.find(expr); found != definitions_.end()) return found->second;
  if (!results_.contains(expr)) {
    const Expr rebuilt = rebuild(*expr.node());
    results_[expr] = simplifier_ && affects(rebuilt) ? simplifier_(rebuilt) : rebuilt;
  }
  return assume_at_least(results_.at(expr), expr.range().low);
}

std::vector<Expr> Substitution::operator()(std::vector<Expr> exprs) {
  for (Expr& expr : exprs) expr = (*this)(expr);
  return exprs;
}

Primitive Substitution::operator()(Primitive primitive) {
  if (!definitions_.empty()) for_each_expr(primitive, [&](Expr& expr) { expr = (*this)(expr); });
  return primitive;
}

Expr Substitution::rebuild(const ExprNode& node) {
  using enum ExprNode::Kind;
  expect(node.kind != kRemainder, "symbols are replaced only in the host's expressions");
  const std::vector<Expr> operands = (*this)(node.operands);
  if (node.kind == kSum) {
    Expr total = node.offset;
    for (const Term& term : node.terms) total = total + product((*this)(term.factors)) * term.coefficient;
    return total;
  }
  switch (node.kind) {
    case kSymbol:
      return Expr::count(node.id, (*this)(node.extent.value()) - 1);
    case kFloorDiv:
      return floor_div(operands[0], operands[1]);
    case kGroup:
      return grouped(operands[0]);
    case kMin:
      return min(operands[0], operands[1]);
    case kMax:
      return max(operands[0], operands[1]);
    case kIsNegative:
      return less(operands[0], 0);
    case kIsZero:
      return equal(operands[0], 0);
    case kSelect:
      return select(operands[0], operands[1], operands[2]);
    default:
      return apply(node.op, node.operand_type, node.result_type, operands);
  }
}

void for_each_expr(Primitive& primitive, const std::function<void(Expr&)>& visit) {
  const auto all = [&](auto&... lists) { (std::ranges::for_each(lists, visit), ...); };
  std::visit(
      Overloaded{
          [&](prim::View& view) {
            for (prim::View::Axis& axis : view.axes) visit(axis.step);
            all(view.starts);
          },
          [&](prim::Pad& pad) { all(pad.before, pad.after); }, [&](prim::Suppress& suppress) { visit(suppress.limit); },
          [&](prim::RecurrenceStep& step) { visit(step.step); },
          [&](OneOf<prim::Conv, prim::PackedConv> auto& conv) { all(conv.window.before, conv.window.after); },
          [&](prim::Readback& readback) { all(readback.places); }, [&](prim::If& branch) { visit(branch.condition); },
          [&](prim::Loop& loop) {
            visit(loop.condition);
            all(loop.values);
          },
          [&](prim::Repeat& repeat) {
            visit(repeat.condition);
            visit(repeat.remaining);
            all(repeat.values);
          },
          [&](prim::Check& check) {
            visit(check.condition);
            all(check.arguments);
          },
          [&](prim::Guard& guard) { visit(guard.value); },
          [&](prim::Depthwise& layer) {
            all(layer.window.before, layer.window.after);
            if (layer.conv) all(layer.conv->before, layer.conv->after);
          },
          [&](prim::CacheUpdate& update) {
            if (update.cleared_end) visit(*update.cleared_end);
          },
          [](OneOf<prim::Map, prim::Reshape, prim::Concat, prim::Gather, prim::Scatter, prim::Reduce, prim::Stored,
                   prim::Scores, prim::State, prim::MatMul, prim::PackedMatMul, prim::QuantizedMatMul, prim::Attention,
                   prim::Sort, prim::Compact, prim::RoiAlign, prim::Recurrence, prim::Iterate, prim::Moments,
                   prim::Scan, prim::Fourier, prim::Else, prim::EndIf, prim::TileSums, prim::Peak> auto&) {},
          [](In<Category::kLeaf, Category::kTransfer> auto&) {}},
      primitive);
}

}  // namespace steppe
