#pragma once

#include <cstdint>
#include <vector>

#include "cuda/runtime/loaded_plan.h"
#include "cuda/runtime/stream.h"
#include "cuda/runtime/trace.h"

namespace steppe::cuda {

/// The door that every launch passes, other than a graph's replay of what once passed it.
class Launcher {
 public:
  Launcher(const LoadedPlan& loaded, Frame& frame, Stream& stream);

  /// Starts a series of launches. Each is appended to `record`, and stamps `trace`, unless those are null.
  void begin(std::vector<KernelCall>* record, Trace* trace);
  /// The same, but nothing is launched.
  void begin_recording(std::vector<KernelCall>& record, Trace* trace);
  void end_recording() { only_records_ = false; }
  bool only_records() const { return only_records_; }
  /// Before a run that launches kernel by kernel: has the stream use the launch thread, if that is worth it.
  void request_launch_thread();
  /// For the launches from now on.
  void share_gpu(bool shares) { call_.shares_gpu = shares; }
  void launch(const step::Launch& step);
  /// While only recording: the kernel that chooses, and the end of each of its branches.
  void open_branches(int kernel);
  void end_branch();
  /// After a wait: what kernels have found, by symbol.
  std::int64_t* counts() const { return reinterpret_cast<std::int64_t*>(failure_.get()) + 1; }
  /// The next kernel follows a copy, so it cannot be chained.
  void serialize_next_launch() { follows_kernel_ = false; }
  /// After a wait: throws the failure that a kernel has reported since `begin`, if there is one.
  void raise_any_failure();

 private:
  void upload_arguments();
  void check_launch(CUresult result, const KernelCall& call) const;
  std::uint32_t* failure_word() const { return reinterpret_cast<std::uint32_t*>(failure_.get()); }

  const LoadedPlan& loaded_;
  Frame& frame_;
  Stream& stream_;
  /// The failure word, and then the counts.
  Memory failure_;
  /// Those of the indirect kernel in hand. The stream orders each upload after the kernel before.
  Memory arguments_;
  std::vector<KernelCall>* record_ = nullptr;
  Trace* trace_ = nullptr;
  KernelCall call_;
  bool only_records_ = false;
  /// Where in the record each open choice is, and how many of its branches have ended.
  std::vector<std::pair<std::size_t, int>> choices_;
  bool follows_kernel_ = false;
  /// A kernel that would have waited for those before it had nothing to do, so the next must wait in its place.
  bool must_wait_for_previous_ = false;
};

}  // namespace steppe::cuda
