// One launch in place of several of a plan's kernels. A decoder's kernels each take about as long as a launch, so their
// number decides its time. The plan stays as it is: the kernels that are replaced launch nothing, but for the last.
#pragma once

#include <memory>
#include <vector>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda {

class MergedRoutine : public GeneratedRoutine {
 public:
  /// Whether it does the work of this kernel of the plan in a run. That follows from the extents alone. If it replaces
  /// any kernel, it replaces the last.
  virtual bool replaces(Frame& frame, int kernel) const = 0;
  /// Whether it does so in every run, so that the kernel's own code need not be compiled.
  virtual bool always_replaces(int kernel) const = 0;

 protected:
  using GeneratedRoutine::GeneratedRoutine;
};

/// Finds the kernels that can share a launch, and wraps their routines.
void add_merged_launches(Plan& plan, std::vector<std::unique_ptr<Routine>>& routines);

}  // namespace steppe::cuda
