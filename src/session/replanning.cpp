#include "session/replanning.h"

#include <algorithm>
#include <vector>

#include "base/fail.h"

namespace steppe {
namespace {

/// Each miss settles one more guard, unless two plans disagree on an earlier one: another thread is writing to the
/// input, or the value sits on a rounding edge. That could go on for ever.
constexpr int kMostContradictions = 4;

}  // namespace

bool PlanRequest::extends(const PlanRequest& other) const {
  const onnx::Assumptions& own = assumptions;
  const onnx::Assumptions& asked = other.assumptions;
  return wide_indices == other.wide_indices && widening.step == other.widening.step &&
         own.tie_named_dimensions == asked.tie_named_dimensions && own.regular_shapes == asked.regular_shapes &&
         own.ranks == asked.ranks && own.scalar_ranks == asked.scalar_ranks &&
         own.replaced_defaults == asked.replaced_defaults && own.guards.size() >= asked.guards.size() &&
         std::equal(asked.guards.begin(), asked.guards.end(), own.guards.begin());
}

Target PlanRequest::applied_to(Target target) const {
  target.wide_indices = target.wide_indices || wide_indices;
  widening.apply_to(target);
  return target;
}

void Replanner::amend(const Replan& replan) {
  onnx::Assumptions& assumptions = request_.assumptions;
  std::vector<std::int64_t>& guards = assumptions.guards;
  switch (replan.reason) {
    case Replan::Reason::kGuardMiss:
      if (replan.guard < known_guards_ && ++contradictions_ > kMostContradictions)
        fail(ErrorKind::kRunFailed, "a value that decides a rank, an axis or a branch kept changing during the run");
      guards.resize(replan.guard);
      guards.push_back(replan.value);
      break;
    case Replan::Reason::kUnequalExtents:
      expect(assumptions.tie_named_dimensions, "only a plan with tied dimensions needs them equal");
      assumptions.tie_named_dimensions = false;
      break;
    case Replan::Reason::kIrregularShapes:
      expect(assumptions.regular_shapes, "only a plan for regular shapes checks for them");
      assumptions.regular_shapes = false;
      guards.clear();
      break;
    case Replan::Reason::kWideIndices:
      expect(!request_.wide_indices, "64-bit indices serve any tensor");
      request_.wide_indices = true;
      // The guards are learnt again, so that the wide plans are the same whichever narrow ones were cached.
      guards.resize(std::min(guards.size(), given_guards_));
      break;
  }
  known_guards_ = guards.size();
}

}  // namespace steppe
