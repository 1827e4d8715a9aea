#include "passes/loops/iterations.h"

#include <algorithm>

namespace steppe {

using Kind = ExprNode::Kind;

Iterations::Iterations(const Expr& number, const Expr& trips, const Expr& enters)
    : number_(number),
      trips_(trips),
      count_(enters == less(0, trips) ? max(trips, 0) : assume_at_least(select(enters, trips, 0), 0)) {
  settle_.define(number, number);
}

std::optional<Iterations::Line> Iterations::line_of(const Expr& expr) {
  Expr slope;
  for (Term term : expr.terms()) {
    const auto own = std::ranges::find(term.factors, number_);
    if (own == term.factors.end()) continue;
    term.factors.erase(own);
    slope = slope + product(term.factors) * term.coefficient;
  }
  const Line line{expr - slope * number_, slope};
  return varies(line.start) || varies(line.slope) ? std::nullopt : std::optional(line);
}

bool Iterations::is_never_negative(const Expr& expr) {
  const auto line = line_of(expr);
  if (!line) return expr.range().low >= 0;
  const bool starts_so = less(line->start, 0) == 0;
  const bool ends_so = less(line->start + line->slope * (trips_ - 1), 0) == 0;
  return (starts_so || line->slope.range().high <= 0) && (ends_so || line->slope.range().low >= 0) &&
         (starts_so || ends_so);
}

Expr Iterations::simplify(const Expr& atom) {
  const ExprNode& node = *atom.node();
  if (node.kind == Kind::kIsNegative) {
    if (is_never_negative(node.operands[0])) return 0;
    if (is_never_negative(-1 - node.operands[0])) return 1;
  } else if (node.kind == Kind::kMin || node.kind == Kind::kMax) {
    for (const int lesser : {0, 1}) {
      // Of operands whose difference may wrap, `less` makes an opaque atom.
      const Expr is_wrong = less(node.operands[1 - lesser], node.operands[lesser]);
      if (varies(is_wrong) && simplify(is_wrong) == 0)
        return node.operands[node.kind == Kind::kMin ? lesser : 1 - lesser];
    }
  }
  return atom;
}

void Iterations::define(const Expr& symbol, Value tensor) {
  data_.define(symbol, symbol);
  tensors_[symbol] = tensor;
}

Value Iterations::tensor_of(Builder& b, const Expr& expr, DType dtype) {
  if (!varies(expr)) return b.known(dtype, {1}, {expr});
  const ExprNode& node = *expr.node();
  if (node.kind == Kind::kSelect) {
    return b.select(tensor_of(b, node.operands[0], DType::kBool), tensor_of(b, node.operands[1], dtype),
                    tensor_of(b, node.operands[2], dtype));
  }
  if (!tensors_.contains(expr)) tensors_[expr] = compute(b, expr);
  return b.cast(tensors_.at(expr), dtype);
}

Value Iterations::compute(Builder& b, const Expr& expr) {
  const ExprNode& node = *expr.node();
  const auto whole = [&](const Expr& part) { return tensor_of(b, part, DType::kInt64); };
  Values operands;
  for (const Expr& operand : node.operands) operands.push_back(tensor_of(b, operand, node.operand_type));
  switch (node.kind) {
    case Kind::kSymbol:
      require_batchable(expr == number_);
      return b.iota(count_);
    case Kind::kSum: {
      Value total = whole(node.offset);
      for (const Term& term : node.terms) {
        Value part = whole(term.coefficient);
        for (const Expr& factor : term.factors) part = part * whole(factor);
        total = total + part;
      }
      return total;
    }
    case Kind::kFloorDiv: {
      const Value truncated = operands[0] / operands[1];
      if (is_never_negative(node.operands[0]) && node.operands[1].range().low >= 0) return truncated;
      const Value rest = b.map(MapOp::kRem, operands);
      const Value is_rounded_up =
          b.select(b.less(operands[1], whole(0)), b.less(whole(0), rest), b.less(rest, whole(0)));
      return truncated - b.cast(is_rounded_up, DType::kInt64);
    }
    case Kind::kGroup:
      return operands[0];
    case Kind::kMin:
      return b.min(operands[0], operands[1]);
    case Kind::kMax:
      return b.max(operands[0], operands[1]);
    case Kind::kIsNegative:
      return b.less(operands[0], whole(0));
    case Kind::kIsZero:
      return b.equal(operands[0], whole(0));
    default:
      return node.op == MapOp::kCast ? b.cast(operands[0], node.result_type) : b.map(node.op, operands);
  }
}

// The condition must be a conjunction of bounds on lines. If it never fails, the result is at least the count.
Expr Iterations::first_failure(const Expr& condition) {
  if (!varies(condition)) return select(condition, count_, 0);
  const ExprNode& node = *condition.node();
  if (node.kind == Kind::kMin) return min(first_failure(node.operands[0]), first_failure(node.operands[1]));
  const auto line = node.kind == Kind::kIsNegative ? line_of(node.operands[0]) : std::nullopt;
  if (!line || !line->slope.is_constant()) throw NotBatchable{};
  if (line->slope.offset() < 0) return select(less(line->start, 0), count_, 0);
  are_checked_against_extent_ |= !line->start.has(Origin::kData);
  return max(ceil_div(-line->start, line->slope), 0);
}

prim::Check Iterations::hoist(prim::Check check) {
  const Expr first = first_failure(check.condition);
  Substitution at_first;
  at_first.define(number_, first);
  check.condition = less_equal(count_, first);
  check.arguments = at_first(check.arguments);
  return check;
}

}  // namespace steppe
