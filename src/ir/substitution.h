#pragma once

#include <functional>
#include <unordered_map>
#include <vector>

#include "ir/primitives.h"

namespace steppe {

/// Puts expressions in place of symbols, and simplifies again whatever held one.
class Substitution {
 public:
  /// Gets each atom that held a symbol, once its operands are done, and may return something simpler.
  using Simplifier = std::function<Expr(const Expr&)>;

  explicit Substitution(Simplifier simplifier = {}) : simplifier_(std::move(simplifier)) {}

  void define(const Expr& symbol, const Expr& value);
  /// Whether `expr` holds a symbol that has been defined.
  bool affects(const Expr& expr);

  Expr operator()(const Expr& expr);
  std::vector<Expr> operator()(std::vector<Expr> exprs);
  Primitive operator()(Primitive primitive);

 private:
  Expr rebuild(const ExprNode& node);

  Simplifier simplifier_;
  std::unordered_map<Expr, Expr> definitions_;
  std::unordered_map<Expr, Expr> results_;
  std::unordered_map<Expr, bool> is_affected_;
};

/// Calls `visit` with each of the primitive's expressions.
void for_each_expr(Primitive& primitive, const std::function<void(Expr&)>& visit);

}  // namespace steppe
