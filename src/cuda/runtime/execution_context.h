#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/concurrency.h"
#include "cuda/runtime/graph_cache.h"
#include "cuda/runtime/launcher.h"
#include "cuda/runtime/pending_work.h"
#include "cuda/runtime/tensor_pools.h"
#include "cuda/runtime/weights.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// All that one run at a time needs of its own: a stream, memory, and the graphs that were recorded on that memory.
/// Callers make the GPU's context current. It stays usable after a failure.
class ExecutionContext final : private Machine {
 public:
  /// `frame` is blank before the setup, and afterwards is what `set_up` returned.
  ExecutionContext(const LoadedPlan& loaded, Frame frame, Budget& budget);
  ~ExecutionContext() override;

  /// Takes the setup steps, and returns a frame with the addresses of the weights.
  Frame set_up(Weights& weights);
  /// See `Executable::run`.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations);

  /// Its share of the session's counts.
  SessionStats stats() const;

 private:
  void* arena(std::size_t offset, std::size_t end) override { return reach(arena_, end) + offset; }
  void* allocate(int buffer, std::size_t bytes) override;
  void launch(const step::Launch& step) override { launcher_.launch(step); }
  void upload(const Tensor& tensor, void* to) override;
  void read_back(const void* from, void* to, std::size_t bytes) override;
  void copy(const void* from, void* to, std::size_t bytes) override;
  bool takes_both_branches(const step::If& branch) override;
  void end_branch() override { launcher_.end_branch(); }
  const std::int64_t* fetch_counts();

  std::vector<Tensor> run_steps(const std::vector<Tensor>& inputs, const std::vector<Destination>& destinations);
  void leave_running(const std::vector<Tensor>& inputs);
  std::byte* reach(Arena& arena, std::size_t end);
  void* stand_in(std::size_t bytes);
  void place_inputs(const std::vector<Tensor>& inputs);
  void* place_output(int index, std::size_t bytes);
  void launch_directly(bool records);
  void record_both_branches();
  bool replay();
  bool move_buffers(LaunchGraph& graph);
  void make_result(int index);
  void send_outputs();
  std::string trace_of_last_run();
  void attach(RunLog& log);

  const LoadedPlan& loaded_;
  const Plan& plan_;
  TensorPools& pools_;
  PendingWork& pending_;
  ConcurrencyTracker tracker_;
  Frame frame_;
  Stream stream_;
  Arena arena_;
  /// Holds the GPU's copies of those inputs and outputs that kernels cannot use where they are.
  Arena io_buffers_;
  std::optional<Trace> trace_;
  Launcher launcher_;
  GraphCache graphs_;
  GraphCache::Key key_;
  std::int64_t direct_runs_ = 0;
  std::int64_t graph_runs_ = 0;

  // Of the run in hand, or the last one:
  Weights* weights_ = nullptr;
  const std::vector<Destination>* destinations_ = nullptr;
  std::vector<Tensor> results_;
  /// The outputs that lie in a stand-in of the size of their bound.
  std::vector<bool> is_bounded_;
  bool has_waited_ = false;
  Trace* stamping_ = nullptr;
  std::size_t stand_in_bytes_ = 0;
  std::vector<KernelCall> calls_;
  const std::vector<KernelCall>* launched_ = nullptr;
};

}  // namespace steppe::cuda
