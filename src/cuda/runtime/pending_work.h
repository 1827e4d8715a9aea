#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <vector>

#include "cuda/driver/gpu.h"
#include "steppe/tensor.h"

namespace steppe::cuda {

/// Work on a GPU that nobody has waited for, and that Steppe's next work there must follow.
class PendingWork {
 public:
  /// That of a GPU, which need not be open. It is never destroyed.
  static PendingWork& on(int device);

  /// The kernels of an interrupted run, which end at `event` and use `tensors`.
  void add_run(Owned<CUevent> event, std::vector<Tensor> tensors);
  /// All that is queued on any stream. It makes no call to the driver.
  void add_all_streams() { ++requested_syncs_; }

  /// Waits for it all. The GPU's context must be current.
  void wait();
  /// Lets go of the runs that have ended. The GPU's context must be current.
  void drop_ended_runs();

 private:
  struct Run {
    Owned<CUevent> end;
    std::vector<Tensor> tensors;
  };

  std::mutex mutex_;
  std::list<Run> runs_;
  std::atomic<bool> has_runs_ = false;
  std::atomic<std::uint64_t> requested_syncs_ = 0;
  std::atomic<std::uint64_t> finished_syncs_ = 0;
};

}  // namespace steppe::cuda
