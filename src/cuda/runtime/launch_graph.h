#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "cuda/jit/modules.h"
#include "cuda/runtime/kernel_call.h"

namespace steppe::cuda {

/// What a run launched, and where its buffers were.
struct Recording {
  std::vector<KernelCall> calls;
  std::vector<void*> addresses;
};

/// Adds `calls` to `graph` as a chain that starts after `dependencies`, and the node of each call to `nodes`. Returns
/// the chain's last node.
CUgraphNode add_calls(const Gpu& gpu, CUgraph graph, std::span<const CUgraphNode> dependencies,
                      std::span<KernelCall> calls, std::vector<CUgraphNode>& nodes);

/// A recording as a CUDA graph.
///
/// It is built node by node rather than by stream capture: while any stream is capturing, a device-wide wait on another
/// of the application's threads would fail.
class LaunchGraph {
 public:
  /// `modules` keeps the kernels loaded, since a build may outlast its session.
  LaunchGraph(const Gpu& gpu, Recording recording, std::shared_ptr<const Modules> modules)
      : gpu_(gpu), modules_(std::move(modules)), recording_(std::move(recording)) {}

  /// Takes about 10 µs a kernel. If it fails, the graph never becomes ready.
  void build() noexcept;
  bool is_ready() const { return state_ == State::kReady; }
  bool is_waiting() const { return state_ == State::kWaiting; }
  /// Why it could not be built, or "".
  std::string problem() const { return state_ == State::kFailed ? problem_ : ""; }
  void discard(std::string problem);

  // Once it is ready:
  Recording& recording() { return recording_; }
  /// Takes up a change to one of the recording's calls, whose cluster must be as it was.
  void update(std::size_t call);
  void launch(CUstream stream) const;

 private:
  enum class State : std::uint8_t { kWaiting, kReady, kFailed };

  const Gpu& gpu_;
  std::shared_ptr<const Modules> modules_;
  Recording recording_;
  Owned<CUgraph> graph_;
  Owned<CUgraphExec> executable_;
  std::vector<CUgraphNode> nodes_;
  std::string problem_;
  std::atomic<State> state_ = State::kWaiting;
};

}  // namespace steppe::cuda
