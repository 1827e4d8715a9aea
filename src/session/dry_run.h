#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "plan/replan.h"

namespace steppe {

struct DryRun {
  std::optional<std::int64_t> arena_bytes;
  std::string problem;  ///< Why there is no size: it depends on data, or the model cannot take the shapes.
};

/// Takes a plan's steps without its kernels, as far as the shapes of `inputs` alone decide them. It adds to
/// `plan.shapes`.
OrReplan<DryRun> dry_run(Plan& plan, const std::vector<Tensor>& inputs);

}  // namespace steppe
