#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "passes/loops/iterations.h"
#include "passes/rewriter.h"

namespace steppe {

/// A loop of a rewriter's old graph, whose trip count is known before it starts, and whose body opens no scope.
class CountedLoop {
 public:
  struct Carry {
    /// An appended or assigned value only collects what the iterations give it.
    enum class Kind : std::uint8_t { kUnchanged, kAppended, kAssigned, kState };
    Kind kind = Kind::kState;
    Value initial;  ///< In the new graph, as is `last`.
    Value current;
    Value next;
    Value after;  ///< Null if nothing reads it.
    Value last;
  };
  /// A check of the body, and what stands for it outside the loop.
  using HoistedCheck = std::pair<Value, prim::Check>;

  /// Nothing for any other loop, or one that never runs twice.
  static std::optional<CountedLoop> find(Rewriter& r, Value loop);

  Value opening() const { return loop_; }
  Value closing() const { return repeat_; }
  /// The nodes between the two.
  Values body() const;
  std::vector<Carry> carries() const;
  /// The first counts the iterations, and the others are extents of carried values.
  const std::vector<Expr>& symbols() const { return loop_->as<prim::Loop>()->symbols; }

  // These are in the new graph's terms.
  const Expr& trips() const { return trips_; }
  Expr enters() const;
  Expr first_value(std::size_t symbol) const;
  Expr next_value(std::size_t symbol) const;

  /// Whether the trip count is small, or follows from the size of a tensor. A kernel cannot be interrupted.
  bool has_bounded_trips() const;
  void add_checks(const std::vector<HoistedCheck>& checks) const;
  /// Leaves the loop out of the new graph. Its results are the carries' last values, and its symbols' `final_values`.
  void replace(const std::vector<Carry>& carries, const std::vector<Expr>& final_values) const;

 private:
  CountedLoop(Rewriter& r, Value loop, Value repeat, Expr trips)
      : r_(r), loop_(loop), repeat_(repeat), trips_(std::move(trips)) {}

  Value carried_by(Value marker, int index) const;

  Rewriter& r_;
  Value loop_;
  Value repeat_;
  Expr trips_;
};

/// `initial`, and then each of `parts` [iterations, ...] joined to it along `axis`.
Value append_all(Value initial, Value parts, int axis);

}  // namespace steppe
