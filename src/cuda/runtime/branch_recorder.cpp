#include "cuda/runtime/branch_recorder.h"

#include <array>
#include <utility>
#include <vector>

namespace steppe::cuda {

bool BranchRecorder::takes_both_branches(const step::If& branch) {
  launch({branch.kernel});
  open_.push_back({.condition_call = calls_.size() - 1});
  calls_.back().branches = {0, 0};
  serialize_next_launch();
  return true;
}

void BranchRecorder::end_branch() {
  OpenIf& innermost = open_.back();
  std::array<std::size_t, 2>& sizes = calls_[innermost.condition_call].branches.value();
  sizes.at(innermost.ended_branches) = calls_.size() - innermost.condition_call - 1 - sizes[0];
  if (++innermost.ended_branches == 2) open_.pop_back();
  serialize_next_launch();
}

std::optional<Recording> record_both_branches(ExecutionContext& context, LaunchOptions options) {
  Frame frame = context.frame;
  std::vector<KernelCall> calls;
  options.record = &calls;
  // The outputs stay where the run put them.
  BranchRecorder recorder(context, frame, options,
                          [&frame](int buffer, std::size_t /*bytes*/) { return frame.addresses[buffer]; });
  try {
    // A need for another plan can only be that of the branch which the run did not take.
    const DryWalk walked = dry_walk(context.loaded.plan, frame, recorder);
    if (walked.needs_data || walked.replan) return std::nullopt;
  } catch (const Error& error) {
    // That branch may be impossible for these shapes, or too large for the GPU. It must not fail the run.
    if (error.kind() == ErrorKind::kInternal) throw;
    return std::nullopt;
  }
  return Recording{std::move(calls), std::move(frame.addresses)};
}

}  // namespace steppe::cuda
