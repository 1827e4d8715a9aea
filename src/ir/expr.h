#pragma once

#include <fmt/core.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/map_op.h"

namespace steppe {

/// Inclusive bounds. The extremes of int64 stand for "unbounded".
struct Range {
  std::int64_t low = std::numeric_limits<std::int64_t>::min();
  std::int64_t high = std::numeric_limits<std::int64_t>::max();
};

/// Where a symbol's value comes from. The values are bits of `Expr::origins()`.
enum class Origin : std::uint8_t {
  kDimension = 1,  ///< The extent of an input.
  kData = 2,       ///< An element of a small input, or of a tensor that was read back.
  kLocal = 4,      ///< A coordinate or a loaded index inside one kernel.
  kCount = 8,      ///< How many elements a kernel found. On a GPU the host knows only a bound, unless it waits.
};

/// 128 bits that identify a structure.
struct Digest {
  std::uint64_t high = 0;
  std::uint64_t low = 0;

  Digest& add(std::uint64_t word);
  Digest& add(const Digest& other) { return add(other.high).add(other.low); }
  auto operator<=>(const Digest&) const = default;
};

struct ExprNode;
struct Term;

/// An immutable 64-bit integer expression over symbols, kept as a polynomial in normal form, so that equal
/// expressions mostly compare equal. It serves for dimensions, for the elements of small tensors (floats as their
/// `Bits`) and for index arithmetic in kernels.
///
/// Its size is bounded. A sum or product that would grow too long, or overflow a coefficient, becomes one atom, which
/// keeps its value and takes no further part in simplifying.
class Expr {
 public:
  Expr() = default;
  template <std::integral T>
  Expr(T value) : value_(static_cast<std::int64_t>(value)) {}  // NOLINT(google-explicit-constructor)
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}

  /// `id` tells apart the host symbols of a graph, or the local ones of a kernel. `name` is for messages.
  static Expr symbol(Origin origin, int id, Range range, std::string name = {});
  /// A local symbol that runs from 0 to `extent` - 1.
  static Expr coordinate(int id, const Expr& extent);

  /// A symbol of `Origin::kCount`, from 0 to `bound`.
  static Expr count(int id, const Expr& bound);

  std::optional<std::int64_t> constant() const { return node_ ? std::nullopt : std::optional(value_); }
  bool is_constant() const { return !node_; }
  /// Null for a constant.
  const ExprNode* node() const { return node_.get(); }
  Range range() const;
  Digest digest() const;
  /// The union of the `Origin` bits of its symbols.
  unsigned origins() const;
  bool has(Origin origin) const { return (origins() & static_cast<unsigned>(origin)) != 0; }
  /// The polynomial: `offset()` plus the sum of `terms()`.
  std::int64_t offset() const;
  std::vector<Term> terms() const;
  /// The greatest integer that provably divides it; 0 for zero.
  std::int64_t known_factor() const;

  /// Provably equal. Unequal expressions may still have equal values.
  bool operator==(const Expr& other) const;

 private:
  std::shared_ptr<const ExprNode> node_;
  std::int64_t value_ = 0;
};

using Dim = Expr;
using Shape = std::vector<Dim>;

/// A coefficient times atoms, which are the expressions that are not sums.
struct Term {
  std::int64_t coefficient = 1;
  std::vector<Expr> factors;
};

struct ExprNode {
  enum class Kind : std::uint8_t {
    kSum,
    kSymbol,
    kFloorDiv,   ///< Dividing by zero gives 0.
    kRemainder,  ///< Only in a kernel. The operands are the dividend, the divisor and their quotient.
    kGroup,      ///< Its operand, in parentheses that are never multiplied out.
    kMin,
    kMax,
    kIsNegative,  ///< 1 or 0.
    kIsZero,
    kSelect,
    kApply,  ///< Any `MapOp`, evaluated as written: this is how floats take part.
  };
  Kind kind = Kind::kSum;
  unsigned origins = 0;
  int depth = 0;
  Range range;
  Digest digest;
  std::vector<Expr> operands;
  // kSum:
  std::int64_t offset = 0;
  std::vector<Term> terms;
  // kSymbol:
  int id = 0;
  std::string name;
  std::optional<Expr> extent;  ///< The symbol, or the quotient or remainder in a kernel, is less than this.
  // kApply:
  MapOp op = MapOp::kCast;
  DType operand_type = DType::kInt64;
  DType result_type = DType::kInt64;
};

/// Normalises `offset` plus the sum of `terms`.
Expr polynomial(std::vector<Term> terms, std::int64_t offset = 0);

/// An expression as a kernel sees it: `host` plus the sum of each term's `atoms` times its `scale`.
struct LocalForm {
  struct Part {
    Expr atoms;  ///< A local atom, or a product of them.
    Expr scale;  ///< For the host.
  };
  std::vector<Part> terms;
  Expr host;
};
LocalForm local_form(const Expr& expr);

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
/// For the host. Kernels divide by `divide_index`.
Expr floor_div(const Expr& a, const Expr& b);
/// `a` / `b`, if `b` divides it as a polynomial.
std::optional<Expr> exact_quotient(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
/// Has the sign of `b`.
Expr floor_mod(const Expr& a, const Expr& b);
Expr round_up(const Expr& a, const Expr& multiple);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr product(const Shape& shape);

// Atoms with no simplifying. A kernel computes the first two, by a positive `b`.
Expr local_quotient(const Expr& a, const Expr& b, std::optional<Expr> extent);
Expr local_remainder(const Expr& a, const Expr& b, const Expr& quotient);
Expr grouped(const Expr& expr);

// Conditions are 1 or 0.
Expr less(const Expr& a, const Expr& b);
Expr less_equal(const Expr& a, const Expr& b);
Expr equal(const Expr& a, const Expr& b);
Expr both(const Expr& a, const Expr& b);
Expr either(const Expr& a, const Expr& b);
Expr negated(const Expr& condition);
Expr select(const Expr& condition, const Expr& if_true, const Expr& if_false);
inline bool provably_different(const Expr& a, const Expr& b) { return equal(a, b) == 0; }

/// `op` on elements of small tensors, simplified where they are integers.
Expr apply(MapOp op, DType operand, DType result, const std::vector<Expr>& operands);

/// `expr`, known from now on to be at least `low`.
Expr assume_at_least(const Expr& expr, std::int64_t low);

/// The value of an atom other than a symbol, from those of its operands.
std::int64_t evaluate_atom(const ExprNode& atom, std::span<const std::int64_t> operands);

/// Calls `visit` once for each symbol in `expr`.
void for_each_symbol(const Expr& expr, const std::function<void(const ExprNode&)>& visit);

std::string to_string(const Expr& expr);
/// "[N,3,224,224]".
std::string to_string(const Shape& shape);

}  // namespace steppe

template <>
struct std::hash<steppe::Digest> {
  std::size_t operator()(const steppe::Digest& digest) const { return digest.low; }
};

template <>
struct std::hash<steppe::Expr> {
  std::size_t operator()(const steppe::Expr& expr) const { return expr.digest().low; }
};

template <>
struct fmt::formatter<steppe::Expr> : fmt::formatter<fmt::string_view> {
  template <class Context>
  auto format(const steppe::Expr& expr, Context& context) const {
    return fmt::format_to(context.out(), "{}", steppe::to_string(expr));
  }
};
