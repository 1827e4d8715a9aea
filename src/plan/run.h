#pragma once

#include <optional>
#include <vector>

#include "plan/replan.h"
#include "steppe/tensor.h"

namespace steppe {

/// One execution of a plan. Call `prepare`, `enqueue` and `finish` once each, in that order.
///
/// A run holds its memory for as long as it lives, so several may be in flight. After a step that throws or returns a
/// `Replan`, the run can only be destroyed. Destroying an unfinished run waits for its work and drops its results.
class Run {
 public:
  Run() = default;
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;
  virtual ~Run() = default;

  /// Binds the input shapes and decides how to launch. It launches none of the plan's kernels.
  [[nodiscard]] virtual std::optional<Replan> prepare() = 0;
  /// Places the buffers and queues the copies and kernels. It waits for the device where the host needs a value from
  /// it. Guards and checks are steps of the plan, so this too may ask for another plan. On the CPU the kernels run
  /// here.
  [[nodiscard]] virtual std::optional<Replan> enqueue() = 0;
  /// Waits for the work, and throws the failure that a kernel reported, if there is one. Returns a tensor for each
  /// output of the graph; one that is not wanted may be left empty.
  virtual std::vector<Tensor> finish() = 0;
};

/// A blocking call: the three steps in a row.
inline OrReplan<std::vector<Tensor>> run_to_end(Run& run) {
  if (const std::optional<Replan> replan = run.prepare()) return *replan;
  if (const std::optional<Replan> replan = run.enqueue()) return *replan;
  return run.finish();
}

}  // namespace steppe
