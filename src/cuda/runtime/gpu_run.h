#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/context_pool.h"
#include "cuda/runtime/launcher.h"
#include "cuda/runtime/run_io.h"
#include "plan/run.h"

namespace steppe::cuda {

/// A run on a GPU. It holds one of the plan's execution contexts for as long as it lives.
///
/// Callers make the GPU's context current to construct it, for each step and to destroy it.
class GpuRun final : public Run {
 public:
  /// `inputs` and `destinations` are as for `Executable::run`, and outlive the run.
  GpuRun(ContextPool& contexts, const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations);
  /// A run on the caller's stream, which ends with `leave_queued` in place of `finish`.
  GpuRun(ContextPool& contexts, const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations,
         const CallerStream& stream);
  ~GpuRun() override;

  std::optional<Replan> prepare() override;
  std::optional<Replan> enqueue() override;
  std::vector<Tensor> finish() override;
  /// Queues the last copies. It waits only if an output's shape depends on a count, or the run is traced.
  EnqueuedRun leave_queued(const Submission& submission);

 private:
  const std::vector<Tensor>& inputs() const { return fetched_inputs_.empty() ? given_inputs_ : fetched_inputs_; }
  void fetch_shape_inputs();
  Tensor copy_to_host(const Tensor& input);
  void choose_launch_mode();
  template <class Work>
  void interruptibly(const Work& work);
  void leave_running();
  std::optional<Replan> enqueue_work();
  std::optional<Replan> launch_directly();
  std::optional<Replan> launch_in_pieces();
  Launcher::Allocator output_allocator();
  bool try_to_replay();
  bool try_to_update(LaunchGraph& graph);
  void count_run();
  Tensor queue_transfer(const Tensor& result, const OutputRequest& request);
  std::string trace_text();
  void attach_timestamps(RunLog& log);

  // The lease is first, so that the context goes back last.
  ContextPool::Lease lease_;
  ExecutionContext& context_;
  const LoadedPlan& loaded_;
  /// The id of the caller's stream, or 0.
  const std::uint64_t stream_ = 0;
  const std::vector<Tensor>& given_inputs_;
  /// The inputs, with host copies of those on the GPU whose values decide shapes. Empty if there are none of those.
  std::vector<Tensor> fetched_inputs_;
  std::optional<ConcurrencyTracker::ActiveRun> active_;
  RunIo io_;
  GraphCache::LaunchMode mode_ = GraphCache::LaunchMode::kDirect;
  LaunchOptions options_;
  /// The direct launches, if a graph or a trace file needs them.
  std::vector<KernelCall> calls_;
  /// The graph that was replayed, or null.
  LaunchGraph* graph_ = nullptr;
  /// Only on the caller's stream.
  QueuedRun::Parts queued_;
  bool has_replayed_pieces_ = false;
  /// The stream may have work of this run that nothing has waited for.
  bool is_in_flight_ = false;
};

}  // namespace steppe::cuda
