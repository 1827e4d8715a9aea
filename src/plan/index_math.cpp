#include "plan/index_math.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace steppe {
namespace {

constexpr std::int64_t kMaxInt32 = std::numeric_limits<std::int32_t>::max();

bool is_atom_of(const Expr& expr, ExprNode::Kind kind) { return !expr.is_constant() && expr.node()->kind == kind; }

/// An extent such as (n - 1) / 2 + 1 is a sum whose atom may be -1, so ranges alone miss the sign of a product of two.
/// With each atom counted from its least value, all the coefficients show it.
bool is_natural(const Expr& expr) {
  if (expr.range().low >= 0) return true;
  if (!is_atom_of(expr, ExprNode::Kind::kSum)) return false;
  Expr shifted = expr.offset();
  for (const Term& term : expr.terms()) {
    Expr part = term.coefficient;
    for (const Expr& factor : term.factors) {
      const std::int64_t least = factor.range().low;
      if (least < -kMaxInt32) return false;
      part = part * (assume_at_least(factor, 0) + std::min<std::int64_t>(least, 0));
    }
    shifted = shifted + part;
  }
  return shifted.range().low >= 0 &&
         std::ranges::all_of(shifted.terms(), [](const Term& term) { return term.coefficient > 0; });
}

/// The greatest value of `index`, for the host, if it only grows with its atoms.
std::optional<Expr> greatest(const LocalForm& index) {
  Expr most = index.host;
  for (const auto& [atoms, scale] : index.terms) {
    const std::optional<Expr>& extent = atoms.node()->extent;
    if (atoms.range().low < 0 || !is_natural(scale) || (!extent && atoms.range().high > kMaxInt32)) return std::nullopt;
    most = most + scale * (extent ? *extent - 1 : atoms.range().high);
  }
  return most;
}

/// Whether 0 <= `index` < `extent`.
bool lies_below(const Expr& index, const Expr& extent) {
  if (!is_natural(index)) return false;
  if (index.range().high < extent.range().low) return true;
  const auto most = greatest(local_form(index));
  return most && is_natural(extent - 1 - *most);
}

std::int64_t common_factor(const LocalForm& index) {
  std::int64_t factor = 0;
  for (const LocalForm::Part& term : index.terms) factor = std::gcd(factor, term.scale.known_factor());
  return factor;
}

/// `index` as `quotient * unit + remainder`, with each term whole on one side. The remainder may have any size.
DivMod separate_multiples(const LocalForm& index, const Expr& unit) {
  DivMod parts;
  const auto place = [&](const Expr& atoms, const Expr& scale) {
    const auto times = exact_quotient(scale, unit);
    Expr& side = times ? parts.quotient : parts.remainder;
    side = side + atoms * times.value_or(scale);
  };
  for (const auto& [atoms, scale] : index.terms) place(atoms, scale);
  const std::int64_t offset = index.host.offset();
  if (!unit.is_constant() && exact_quotient(index.host, unit)) {
    place(1, index.host);
  } else {
    const Expr beyond = unit.is_constant() ? floor_mod(offset, unit) : offset;
    place(1, index.host - beyond);
    parts.remainder = parts.remainder + beyond;
  }
  return parts;
}

/// Divisors of `extent` that may be strides in `index`.
std::vector<Expr> shared_strides(const LocalForm& index, const Expr& extent) {
  std::vector<Expr> strides;
  const auto consider = [&](const Expr& stride) {
    if (stride != 1 && stride != extent && std::ranges::count(strides, stride) == 0) strides.push_back(stride);
  };
  consider(std::gcd(common_factor(index), extent.known_factor()));
  for (const LocalForm::Part& term : index.terms) {
    const std::int64_t factor = std::gcd(term.scale.known_factor(), extent.known_factor());
    const Expr symbolic = exact_quotient(term.scale, term.scale.known_factor()).value_or(1);
    if (!is_natural(symbolic)) continue;
    consider(symbolic * factor);
    consider(symbolic);
  }
  return strides;
}

/// The quotient is less than this. A vector's lanes differ in their offsets, and all get the extent of the last.
std::optional<Expr> extent_of_quotient(const LocalForm& index, const Expr& extent) {
  const auto most = greatest(index);
  if (!most) return std::nullopt;
  const std::int64_t lane = index.host.constant().value_or(-1);
  return exact_quotient(*most + (lane >= 0 ? std::max<std::int64_t>(common_factor(index) - lane, 1) : 1), extent);
}

/// Whether `index` is some x / n, and n * `extent` is proven to fit, so that x may be divided by that at once.
bool may_divide_at_once(const Expr& index, const Expr& extent) {
  if (!is_atom_of(index, ExprNode::Kind::kFloorDiv) || !index.has(Origin::kLocal)) return false;
  const ExprNode& quotient = *index.node();
  return (quotient.operands[1] * extent).range().high <= kMaxInt32 ||
         (quotient.extent && exact_quotient(*quotient.extent, extent));
}

/// One step of `join_remainders`, for the term `digit` of `form`, which is a remainder.
std::optional<Expr> joined_at(const Expr& index, const LocalForm& form, const LocalForm::Part& digit) {
  const std::vector<Expr>& operands = digit.atoms.node()->operands;
  const Expr& dividend = operands[0];
  const Expr& divisor = operands[1];
  const Expr& quotient = operands[2];
  const Expr stride = digit.scale * divisor;
  const auto is_present = [&](const LocalForm::Part& wanted) {
    return std::ranges::any_of(form.terms, [&](const LocalForm::Part& term) {
      return term.atoms == wanted.atoms && term.scale == wanted.scale * stride;
    });
  };
  if (std::ranges::all_of(local_form(quotient).terms, is_present))
    return index - quotient * stride + (dividend - digit.atoms) * digit.scale;
  for (const auto& [next, scale] : form.terms) {
    if (!is_atom_of(next, ExprNode::Kind::kRemainder) || scale != stride) continue;
    const Expr& extent = next.node()->operands[1];
    if (next.node()->operands[0] == quotient && may_divide_at_once(quotient, extent))
      return index - next * stride + (divide_index(dividend, divisor * extent).remainder - digit.atoms) * digit.scale;
  }
  return std::nullopt;
}

}  // namespace

DivMod divide_index(const Expr& index, const Expr& extent) {
  if (extent == 1) return {index, 0};
  if (index == 0 || extent == 0) return {0, 0};
  if (index.is_constant() && extent.is_constant()) return {floor_div(index, extent), floor_mod(index, extent)};
  if (lies_below(index, extent)) return {0, assume_at_least(index, 0)};
  const LocalForm form = local_form(index);

  if (const auto [whole, rest] = separate_multiples(form, extent); whole != 0) {
    const bool fits = rest.range().low >= -kMaxInt32 && rest.range().high <= kMaxInt32;
    if (fits || (is_natural(whole) && is_natural(rest)) || lies_below(rest, extent)) {
      const DivMod inner = divide_index(rest, extent);
      const Expr quotient = whole + inner.quotient;
      return {index.range().low >= 0 ? assume_at_least(quotient, 0) : quotient, inner.remainder};
    }
  }
  // (x * s + y) / (n * s) is x / n when y lies below s. A vector's lanes thus share one division.
  for (const Expr& stride : shared_strides(form, extent)) {
    const auto count = exact_quotient(extent, stride);
    if (!count) continue;
    const auto [outer, within] = separate_multiples(form, stride);
    if (!lies_below(within, stride)) continue;
    const DivMod inner = divide_index(index.range().low >= 0 ? assume_at_least(outer, 0) : outer, *count);
    return {inner.quotient, assume_at_least(inner.remainder * stride + within, 0)};
  }

  const Expr dividend = is_natural(index) ? assume_at_least(index, 0) : index;
  const Expr quotient = may_divide_at_once(index, extent)
                            ? divide_index(index.node()->operands[0], index.node()->operands[1] * extent).quotient
                            : local_quotient(dividend, extent, extent_of_quotient(form, extent));
  if (!quotient.has(Origin::kLocal)) return {quotient, assume_at_least(index - quotient * extent, 0)};
  return {quotient, local_remainder(dividend, extent, quotient)};
}

Expr join_remainders(Expr index) {
  const bool was_natural = index.range().low >= 0;
  for (bool has_changed = index.has(Origin::kLocal); has_changed;) {
    has_changed = false;
    const LocalForm form = local_form(index);
    for (const LocalForm::Part& term : form.terms) {
      const auto joined =
          is_atom_of(term.atoms, ExprNode::Kind::kRemainder) ? joined_at(index, form, term) : std::nullopt;
      if (!joined) continue;
      index = *joined;
      has_changed = true;
      break;
    }
  }
  return was_natural ? assume_at_least(index, 0) : index;
}

}  // namespace steppe
