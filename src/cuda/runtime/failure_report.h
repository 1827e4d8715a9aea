#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "cuda/runtime/loaded_plan.h"

namespace steppe::cuda {

/// What it takes to raise a run's failure after its execution context has moved on, or is gone.
struct FailureReport {
  /// Null if no kernel of the plan can fail.
  std::shared_ptr<const LoadedPlan> loaded;
  std::vector<std::int64_t> symbols;
  /// Laid out as `ExecutionContext::reports`.
  std::shared_ptr<void> words;

  /// Throws the failure that a kernel reported, if there is one. With `clears`, it is thrown only once.
  void raise(bool clears) const;
};

}  // namespace steppe::cuda
