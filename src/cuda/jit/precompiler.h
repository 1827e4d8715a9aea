#pragma once

#include <map>
#include <string>

#include "cuda/codegen/routine.h"
#include "steppe/compile.h"

namespace steppe::cuda {

/// Gathers the kernels of several plans, to compile each of them once. Needs no driver.
class Precompiler {
 public:
  /// Generates the plan's kernels, which adds to `plan.shapes`.
  void add(Plan& plan);
  /// Compiles those that `folder` lacks, and fails if it cannot keep them there. The summary has no guards.
  CompileSummary fill(const std::filesystem::path& folder) const;

 private:
  /// By compute capability, and then by text.
  std::map<int, std::map<std::string, KernelSource>> sources_;
};

}  // namespace steppe::cuda
