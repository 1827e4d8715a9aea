#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "cuda/runtime/launcher.h"

namespace steppe::cuda {

/// For a dry walk: puts the launches in `options.record`, with both branches of an If, and submits none.
class BranchRecorder : public Launcher {
 public:
  BranchRecorder(ExecutionContext& context, Frame& frame, const LaunchOptions& options, Allocator allocator)
      : Launcher(context, frame, options, std::move(allocator)), calls_(*options.record) {}

  bool takes_both_branches(const step::If& branch) override;
  void end_branch() override;

 protected:
  void submit_call(KernelCall& /*call*/) override {}

 private:
  struct OpenIf {
    std::size_t condition_call = 0;  ///< The kernel that sets the condition, in `calls_`.
    int ended_branches = 0;
  };

  std::vector<KernelCall>& calls_;
  std::vector<OpenIf> open_;
};

/// Records the run that `context` has just launched, with both branches of each If whose condition is on the GPU, for a
/// graph with conditional nodes. It launches nothing. Returns nothing if these shapes can have no such graph.
/// `options.record` is not used.
std::optional<Recording> record_both_branches(ExecutionContext& context, LaunchOptions options);

}  // namespace steppe::cuda
