#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "cuda/runtime/execution_context.h"

namespace steppe::cuda {

/// How the kernels of one walk are launched.
struct LaunchOptions {
  /// If set, each launch is appended to it.
  std::vector<KernelCall>* record = nullptr;
  /// If set, each kernel writes its timestamps there.
  Trace* trace = nullptr;
  /// See `Launch::shares_gpu`.
  bool shares_gpu = false;
};

/// Takes the steps of one walk on an execution context's stream. Every launch passes through here, other than the
/// replay of a graph that was recorded here.
class Launcher : public Machine {
 public:
  /// Gives memory to a weight or an output, as `Machine::allocate` does.
  using Allocator = std::function<void*(int buffer, std::size_t bytes)>;

  Launcher(ExecutionContext& context, Frame& frame, const LaunchOptions& options, Allocator allocator);

  void* arena(std::size_t offset, std::size_t end) override { return context_.address_in(context_.arena, offset, end); }
  void* allocate(int buffer, std::size_t bytes) override { return allocator_(buffer, bytes); }
  bool can_index(int kernel) override;
  void launch(const step::Launch& step) override;
  void upload(const Tensor& tensor, void* to) override;
  void read_back(const void* from, void* to, std::size_t bytes) override;
  void copy(const void* from, void* to, std::size_t bytes) override;

 protected:
  /// Hands a prepared launch to the stream.
  virtual void submit_call(KernelCall& call);
  /// GPU memory for the arguments of the indirect kernel that is about to be submitted.
  virtual void* room_for_arguments(std::size_t /*bytes*/) { return context_.indirect_arguments.get(); }
  /// What comes before the next kernel is no kernel, so it cannot use programmatic dependent launch.
  void serialize_next_launch() { follows_kernel_ = false; }

 private:
  void upload_arguments();

  ExecutionContext& context_;
  const LoadedPlan& loaded_;
  Frame& frame_;
  LaunchOptions options_;
  Allocator allocator_;
  KernelCall call_;
  bool follows_kernel_ = false;
  /// The next kernel must wait for those before it, perhaps in place of a kernel that had nothing to do.
  bool must_wait_for_previous_ = false;
};

/// Before a run that launches kernel by kernel: has the stream use the launch thread, if that is worth it.
void request_launch_thread(ExecutionContext& context);

}  // namespace steppe::cuda
