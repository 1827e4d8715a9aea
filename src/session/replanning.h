// The search for the plan that serves a call.
#pragma once

#include <cstddef>
#include <utility>
#include <variant>

#include "ir/target.h"
#include "onnx/import.h"
#include "plan/replan.h"
#include "session/auto_precision.h"

namespace steppe {

/// What a plan is to be made for, besides the model and the device.
struct PlanRequest {
  onnx::Assumptions assumptions;
  bool wide_indices = false;
  Widening widening;

  /// A plan made for this request is worth trying for `other`: it agrees on all that `other` knows so far.
  bool extends(const PlanRequest& other) const;
  /// `target`, with the indices and the precisions that the request needs.
  Target applied_to(Target target) const;
};

/// Amends a request after each plan that did not serve.
class Replanner {
 public:
  explicit Replanner(PlanRequest& request)
      : request_(request), given_guards_(request.assumptions.guards.size()), known_guards_(given_guards_) {}

  /// Fails if the plans keep contradicting each other.
  void amend(const Replan& replan);

 private:
  PlanRequest& request_;
  std::size_t given_guards_;  ///< How many guards the first request had values for.
  std::size_t known_guards_;  ///< The same, for the latest request.
  int contradictions_ = 0;
};

/// Calls `attempt(request)`, which returns an `OrReplan`, and amends the request until that gives a result.
///
/// An attempt may use a plan that `extends` the request. If that plan misses a guard, the attempt must copy the plan's
/// guards into the request, since those before the miss have held.
template <class Attempt>
auto replan_until_served(PlanRequest request, const Attempt& attempt) {
  for (Replanner replanner(request);;) {
    auto outcome = attempt(request);
    const Replan* replan = std::get_if<Replan>(&outcome);
    if (replan == nullptr) return std::get<0>(std::move(outcome));
    replanner.amend(*replan);
  }
}

}  // namespace steppe
