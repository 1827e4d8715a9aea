#pragma once

#include <optional>
#include <unordered_map>

#include "ir/builder.h"
#include "ir/substitution.h"

namespace steppe {

/// Thrown where a loop turns out to need its iterations one by one. The nodes built for it so far stay unused.
struct NotBatchable {};

inline void require_batchable(bool condition) {
  if (!condition) throw NotBatchable{};
}

/// The host's arithmetic over all iterations of a loop whose trip count is known before it starts.
class Iterations {
 public:
  /// `start` + `slope` * the number of the iteration.
  struct Line {
    Expr start;
    Expr slope;
  };

  /// Wherever `enters` holds, `trips` is positive.
  Iterations(const Expr& number, const Expr& trips, const Expr& enters);
  Iterations(const Iterations&) = delete;
  Iterations& operator=(const Iterations&) = delete;

  /// How many there are, which may be 0.
  const Expr& count() const { return count_; }
  bool varies(const Expr& expr) { return settle_.affects(expr); }
  /// Simplifies with the knowledge that the number lies below the trip count.
  Substitution& settle() { return settle_; }
  std::optional<Line> line_of(const Expr& expr);
  bool is_never_negative(const Expr& expr);

  /// A symbol that `settle` knows to vary has the elements of `tensor`, which is [count] or [1].
  void define(const Expr& symbol, Value tensor);
  /// Whether `expr` holds such a symbol.
  bool reads_data(const Expr& expr) { return data_.affects(expr); }
  /// `expr` in each iteration, as a tensor [count], or [1] if it does not vary.
  Value tensor_of(Builder& b, const Expr& expr, DType dtype);
  /// A check for before the loop, which fails as the first iteration to fail would.
  prim::Check hoist(prim::Check check);
  /// Whether a hoisted check fails for a trip count that passes some extent.
  bool are_checked_against_extent() const { return are_checked_against_extent_; }

 private:
  Expr simplify(const Expr& atom);
  Expr first_failure(const Expr& condition);
  Value compute(Builder& b, const Expr& expr);

  Expr number_;
  Expr trips_;
  Expr count_;
  Substitution settle_{[this](const Expr& atom) { return simplify(atom); }};
  Substitution data_;
  std::unordered_map<Expr, Value> tensors_;
  bool are_checked_against_extent_ = false;
};

}  // namespace steppe
