// Divisions, extremes and conditions: how they simplify, and their values.
#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "ir/expr.h"
#include "ir/range.h"
#include "ir/scalar_math.h"

namespace steppe {
namespace {

using Kind = ExprNode::Kind;
constexpr Range kAll;

std::int64_t floor_quotient(std::int64_t a, std::int64_t b) {
  const std::int64_t quotient = math::div(a, b);
  return math::rem(a, b) != 0 && (a < 0) != (b < 0) ? quotient - 1 : quotient;
}

Expr make_atom(ExprNode node, Range range) {
  if (range.low == range.high && range.low != kAll.low && range.high != kAll.high) return range.low;
  node.range = range;
  node.digest.add(3).add(static_cast<int>(node.kind)).add(static_cast<int>(node.op));
  node.digest.add(static_cast<int>(node.operand_type)).add(static_cast<int>(node.result_type));
  for (const Expr& operand : node.operands) {
    node.digest.add(operand.digest());
    node.origins |= operand.origins();
    if (!operand.is_constant()) node.depth = std::max(node.depth, operand.node()->depth + 1);
  }
  return Expr(std::make_shared<ExprNode>(std::move(node)));
}

Expr make_atom(Kind kind, std::vector<Expr> operands, Range range) {
  ExprNode node;
  node.kind = kind;
  node.operands = std::move(operands);
  return make_atom(std::move(node), range);
}

Expr opaque(MapOp op, DType operand, DType result, std::vector<Expr> operands) {
  ExprNode node;
  node.kind = Kind::kApply;
  node.op = op;
  node.operand_type = operand;
  node.result_type = result;
  node.operands = std::move(operands);
  const bool bounded = !is_float(result) && size_of(result) < 8;
  return make_atom(std::move(node), bounded ? Range{lowest(result), highest(result)} : kAll);
}

/// Whether differences with `expr` cannot wrap. Extents are small, but models use the extremes of int64 as "the end".
bool is_tame(const Expr& expr) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 62;
  const Range range = expr.range();
  if (range.low > -kLimit && range.high < kLimit) return true;
  return !expr.has(Origin::kData) && expr.offset() > -kLimit && expr.offset() < kLimit;
}

std::int64_t factor_of_terms(const Expr& expr) { return (expr - expr.offset()).known_factor(); }

/// floor(expr / factor), where `factor` divides every coefficient.
Expr divide_terms(const Expr& expr, std::int64_t factor) {
  if (factor == 1) return expr;
  std::vector<Term> terms = expr.terms();
  for (Term& term : terms) term.coefficient /= factor;
  return polynomial(std::move(terms), floor_quotient(expr.offset(), factor));
}

std::optional<Term> divide_term(const Term& term, const Term& divisor) {
  if (math::rem(term.coefficient, divisor.coefficient) != 0) return std::nullopt;
  Term quotient{math::div(term.coefficient, divisor.coefficient), term.factors};
  for (const Expr& factor : divisor.factors) {
    const auto found = std::find(quotient.factors.begin(), quotient.factors.end(), factor);
    if (found == quotient.factors.end()) return std::nullopt;
    quotient.factors.erase(found);
  }
  return quotient;
}

/// Takes the multiples of `divisor` out of `rest`, and returns how many there were.
Expr extract_multiples(Expr& rest, const Expr& divisor) {
  // Each step cancels the leading terms, unless its product was too long to multiply out.
  constexpr int kMaxSteps = 32;
  const Expr whole = rest;
  const Term leading = divisor.is_constant() ? Term{divisor.offset(), {}} : divisor.terms().front();
  Expr quotient = divisor.is_constant() ? floor_quotient(rest.offset(), divisor.offset()) : 0;
  rest = rest - quotient * divisor;
  for (int step = 0; step < kMaxSteps; ++step) {
    std::vector<Term> found;
    for (const Term& term : rest.terms()) {
      if (auto part = divide_term(term, leading)) found.push_back(std::move(*part));
    }
    if (found.empty()) return quotient;
    const Expr part = polynomial(std::move(found));
    quotient = quotient + part;
    rest = rest - part * divisor;
  }
  rest = whole;
  return 0;
}

/// Whether each term is sure to fit 64 bits by itself. A chain of remainders has a small value, but huge terms that
/// cancel, and dividing only some of them would overflow.
bool has_modest_terms(const Expr& expr) {
  constexpr std::int64_t kLimit = std::int64_t{1} << 31;
  const std::vector<Term> terms = expr.terms();
  return std::ranges::all_of(terms, [](const Term& term) { return term.coefficient > 0; }) ||
         std::ranges::all_of(terms,
                             [](const Term& term) { return -kLimit < term.coefficient && term.coefficient < kLimit; });
}

Range quotient_range(Range a, Range b) {
  const auto divide = [](std::int64_t x, std::int64_t y) {
    return x == kAll.low || x == kAll.high ? x : floor_quotient(x, y);
  };
  const std::int64_t least = std::max<std::int64_t>(b.low, 1);
  const std::int64_t most = std::max(b.high, least);
  return {a.low < 0 ? divide(a.low, least) : floor_quotient(a.low, most),
          a.high < 0 ? floor_quotient(a.high, most) : divide(a.high, least)};
}

Expr divide_by_positive(const Expr& a, const Expr& b) {
  const std::int64_t common = std::gcd(factor_of_terms(a), b.known_factor());
  if (common > 1) return floor_div(divide_terms(a, common), divide_terms(b, common));
  const Expr varying = a - a.offset();
  if (const ExprNode* inner = varying.node()) {
    if (inner->kind == Kind::kFloorDiv) {
      return floor_div(inner->operands[0] + inner->operands[1] * a.offset(), inner->operands[1] * b);
    }
    if (a.offset() == 0 && inner->extent == b) return 0;
  }
  Range range = quotient_range(a.range(), b.range());
  if (b.range().low < 1) range = {std::min<std::int64_t>(range.low, 0), std::max<std::int64_t>(range.high, 0)};
  return make_atom(Kind::kFloorDiv, {a, b}, range);
}

bool provably_at_most(const Expr& a, const Expr& b) {
  if (a == b || a.range().high <= b.range().low) return true;
  if (is_tame(a) && is_tame(b) && (b - a).range().low >= 0) return true;
  if (a.has(Origin::kCount) && a.node()->extent == b + 1) return true;
  const auto is_extreme_of = [](const Expr& extreme, Kind kind, const Expr& operand) {
    const ExprNode* node = extreme.node();
    return node != nullptr && node->kind == kind && (node->operands[0] == operand || node->operands[1] == operand);
  };
  return is_extreme_of(a, Kind::kMin, b) || is_extreme_of(b, Kind::kMax, a);
}

/// The simplest expression that is positive exactly when the natural `expr` is. It keeps the last element of a growing
/// tensor, whose extent is min(length, 1), from getting a new extent at each step.
Expr with_same_sign(const Expr& expr) {
  std::vector<Term> terms = expr.terms();
  for (Term& term : terms) {
    if (expr.offset() != 0 || term.coefficient < 0) return expr;
    for (Expr& factor : term.factors) {
      if (factor.range().low < 0) return expr;
      const std::vector<Expr> operands = factor.node()->operands;
      if (factor.node()->kind != Kind::kMin || (operands[0] != 1 && operands[1] != 1)) continue;
      const Expr& capped = operands[operands[0] == 1 ? 1 : 0];
      if (capped.node()->kind != Kind::kSum) factor = capped;
    }
    term.coefficient = 1;
  }
  terms = polynomial(std::move(terms)).terms();
  for (Term& term : terms) term.coefficient = 1;
  return polynomial(std::move(terms));
}

std::vector<Expr> ordered(const Expr& a, const Expr& b) {
  return a.digest() < b.digest() ? std::vector{a, b} : std::vector{b, a};
}

/// An exact integer result, wrapped to its type. Extents are taken to fit in 32 bits, as exporters assume too.
Expr narrowed(const Expr& exact, DType dtype) {
  const Range range = exact.range();
  if (dtype == DType::kInt64 || (range.low >= lowest(dtype) && range.high <= highest(dtype))) return exact;
  if (dtype == DType::kInt32 && !exact.is_constant() && !exact.has(Origin::kData)) return exact;
  if (dtype == DType::kBool) return negated(equal(exact, 0));
  return exact.is_constant() ? Expr(wrap(exact.offset(), dtype)) : opaque(MapOp::kCast, DType::kInt64, dtype, {exact});
}

std::optional<Expr> apply_to_integers(MapOp op, DType dtype, const std::vector<Expr>& operands) {
  const Expr& a = operands.front();
  const Expr& b = operands.back();
  const bool natural = a.range().low >= 0 && b.range().low >= 0;
  switch (op) {
    case MapOp::kCast:
      return a;
    case MapOp::kNeg:
      return -a;
    case MapOp::kAbs:
      return natural ? std::optional(a) : std::nullopt;
    case MapOp::kAdd:
      return a + b;
    case MapOp::kSub:
      return a - b;
    case MapOp::kMul:
      return a * b;
    case MapOp::kDiv:
      return natural ? std::optional(floor_div(a, b)) : std::nullopt;
    case MapOp::kRem:
      return natural && b.range().low > 0 ? std::optional(floor_mod(a, b)) : std::nullopt;
    case MapOp::kMin:
      return min(a, b);
    case MapOp::kMax:
      return max(a, b);
    case MapOp::kEqual:
      return equal(a, b);
    case MapOp::kLess:
      return less(a, b);
    case MapOp::kLessEqual:
      return less_equal(a, b);
    case MapOp::kNot:
      return dtype == DType::kBool ? std::optional(negated(a)) : std::nullopt;
    case MapOp::kAnd:
      return dtype == DType::kBool ? std::optional(both(a, b)) : std::nullopt;
    case MapOp::kOr:
      return dtype == DType::kBool ? std::optional(either(a, b)) : std::nullopt;
    default:
      return std::nullopt;
  }
}

}  // namespace

Expr floor_div(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  if (a == 0 || b == 0) return 0;
  if (a.is_constant() && b.is_constant()) return floor_quotient(a.offset(), b.offset());
  expect(!a.has(Origin::kLocal), "a kernel divides by divide_index");
  if (!is_tame(a) || !is_tame(b) || !has_modest_terms(a)) {
    const bool positive = b.range().low > 0;
    return make_atom(Kind::kFloorDiv, {a, b}, positive ? quotient_range(a.range(), b.range()) : kAll);
  }
  const bool positive = b.range().low >= 0;
  Expr rest = a;
  const Expr quotient = extract_multiples(rest, b);
  if (!positive) return rest == 0 ? quotient : quotient + make_atom(Kind::kFloorDiv, {rest, b}, kAll);
  const Expr result = rest == 0 ? quotient : quotient + divide_by_positive(rest == a ? a : rest, b);
  return a.range().low >= 0 ? assume_at_least(result, 0) : result;
}

std::optional<Expr> exact_quotient(const Expr& a, const Expr& b) {
  if (a == 0 || b == 1) return a;
  if (b == 0) return std::nullopt;
  if (b.is_constant() && b.offset() > 0)
    return a.known_factor() % b.offset() == 0 ? std::optional(divide_terms(a, b.offset())) : std::nullopt;
  if (a == b) return 1;
  Expr rest = a;
  const Expr quotient = extract_multiples(rest, b);
  return rest == 0 ? std::optional(quotient) : std::nullopt;
}

Expr local_quotient(const Expr& a, const Expr& b, std::optional<Expr> extent) {
  ExprNode node{.kind = Kind::kFloorDiv, .origins = static_cast<unsigned>(Origin::kLocal), .operands = {a, b}};
  Range range = quotient_range(a.range(), b.range());
  if (extent) range.high = std::min(range.high, below(*extent).high);
  node.extent = std::move(extent);
  node.digest.add(node.origins);
  return make_atom(std::move(node), range);
}

Expr local_remainder(const Expr& a, const Expr& b, const Expr& quotient) {
  return make_atom({.kind = Kind::kRemainder, .operands = {a, b, quotient}, .extent = b}, below(b));
}

Expr grouped(const Expr& expr) { return expr.is_constant() ? expr : make_atom(Kind::kGroup, {expr}, expr.range()); }

Expr ceil_div(const Expr& a, const Expr& b) { return b.range().low > 0 ? floor_div(a + b - 1, b) : -floor_div(-a, b); }

Expr floor_mod(const Expr& a, const Expr& b) {
  const Expr remainder = a - b * floor_div(a, b);
  return b.range().low > 0 ? assume_at_least(remainder, 0) : remainder;
}

Expr round_up(const Expr& a, const Expr& multiple) { return ceil_div(a, multiple) * multiple; }

Expr min(const Expr& a, const Expr& b) {
  if (provably_at_most(a, b)) return a;
  if (provably_at_most(b, a)) return b;
  if (a == 1 || b == 1) {
    const Expr& capped = a == 1 ? b : a;
    if (const Expr simpler = is_tame(capped) ? with_same_sign(capped) : capped; simpler != capped)
      return min(simpler, 1);
  }
  const Range range{std::min(a.range().low, b.range().low), std::min(a.range().high, b.range().high)};
  return make_atom(Kind::kMin, ordered(a, b), range);
}

Expr max(const Expr& a, const Expr& b) {
  if (provably_at_most(a, b)) return b;
  if (provably_at_most(b, a)) return a;
  const Range range{std::max(a.range().low, b.range().low), std::max(a.range().high, b.range().high)};
  return make_atom(Kind::kMax, ordered(a, b), range);
}

Expr less(const Expr& a, const Expr& b) {
  if (a.range().high < b.range().low) return 1;
  if (provably_at_most(b, a)) return 0;
  if (!is_tame(a) || !is_tame(b)) return opaque(MapOp::kLess, DType::kInt64, DType::kBool, {a, b});
  const Expr difference = a - b;
  if (difference.range().high < 0) return 1;
  return make_atom(Kind::kIsNegative, {divide_terms(difference, factor_of_terms(difference))}, {0, 1});
}

Expr less_equal(const Expr& a, const Expr& b) {
  if (provably_at_most(a, b)) return 1;
  return is_tame(a) && is_tame(b) ? less(a, b + 1) : negated(less(b, a));
}

Expr equal(const Expr& a, const Expr& b) {
  if (a == b) return 1;
  if (a.range().high < b.range().low || b.range().high < a.range().low) return 0;
  Expr difference = a - b;
  if (difference.is_constant()) return 0;
  if (is_tame(a) && is_tame(b)) {
    const std::int64_t factor = factor_of_terms(difference);
    if (difference.offset() % factor != 0 || difference.range().low > 0 || difference.range().high < 0) return 0;
    difference = divide_terms(difference, factor);
  }
  return make_atom(Kind::kIsZero, {difference.terms().front().coefficient < 0 ? -difference : difference}, {0, 1});
}

Expr both(const Expr& a, const Expr& b) { return min(a, b); }
Expr either(const Expr& a, const Expr& b) { return max(a, b); }
Expr negated(const Expr& condition) { return 1 - condition; }

Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false) {
  if (condition.is_constant()) return condition == 0 ? if_false : if_true;
  if (if_true == if_false) return if_true;
  // "a == b ? a : b" is b. Exporters write it to resolve the placeholders in a shape.
  if (condition == equal(if_true, if_false)) return if_false;
  const Range a = if_true.range();
  const Range b = if_false.range();
  return make_atom(Kind::kSelect, {condition, if_true, if_false}, {std::min(a.low, b.low), std::max(a.high, b.high)});
}

Expr apply(MapOp op, DType operand, DType result, const std::vector<Expr>& operands) {
  if (op == MapOp::kSelect) return select(operands[0], operands[1], operands[2]);
  if (std::all_of(operands.begin(), operands.end(), std::mem_fn(&Expr::is_constant))) {
    const std::array<Bits, 2> bits{operands.front().offset(), operands.back().offset()};
    return apply(op, operand, result, std::span<const Bits>(bits));
  }
  const auto is_exact = [](DType dtype) { return !is_float(dtype) && dtype != DType::kUint64; };
  if (is_exact(operand) && is_exact(result)) {
    if (const auto exact = apply_to_integers(op, operand, operands)) return narrowed(*exact, result);
  }
  return opaque(op, operand, result, operands);
}

std::int64_t evaluate_atom(const ExprNode& atom, std::span<const std::int64_t> operands) {
  switch (atom.kind) {
    case Kind::kFloorDiv:
      return floor_quotient(operands[0], operands[1]);
    case Kind::kRemainder:
      return operands[0] - operands[2] * operands[1];
    case Kind::kGroup:
      return operands[0];
    case Kind::kMin:
      return std::min(operands[0], operands[1]);
    case Kind::kMax:
      return std::max(operands[0], operands[1]);
    case Kind::kIsNegative:
      return operands[0] < 0 ? 1 : 0;
    case Kind::kIsZero:
      return operands[0] == 0 ? 1 : 0;
    case Kind::kSelect:
      return operands[0] != 0 ? operands[1] : operands[2];
    default:
      return apply(atom.op, atom.operand_type, atom.result_type, operands);
  }
}

}  // namespace steppe
