#pragma once

#include <atomic>
#include <cstdint>

#include "cuda/driver/gpu.h"

namespace steppe::cuda {

/// Tells one execution context whether its runs share their GPU with others of this process, of any session.
class ConcurrencyTracker {
 public:
  explicit ConcurrencyTracker(const Gpu& gpu)
      : running_(per_gpu<Count>(gpu).running), last_stream_(per_gpu<Count>(gpu).last_stream) {}

  /// The stream of the GPU's latest enqueued run, or 0 once somebody has waited for that stream's run. Nothing says
  /// when a run ends, so one that follows a run on another stream counts as sharing the GPU.
  std::atomic<std::uint64_t>& last_stream() const { return last_stream_; }

  /// A run of that context, which the others see while this lives.
  class ActiveRun {
   public:
    /// `stream` is the id of the caller's, or 0 for a blocking run.
    ActiveRun(ConcurrencyTracker& tracker, std::uint64_t stream) : tracker_(tracker) {
      const std::uint64_t last = stream == 0 ? 0 : tracker.last_stream_.exchange(stream);
      if (tracker.running_++ > 0 || (last != 0 && last != stream)) {
        tracker.runs_alone_ = 0;
      } else if (tracker.runs_alone_ < kRunsUntilAlone) {
        ++tracker.runs_alone_;
      }
    }
    ActiveRun(const ActiveRun&) = delete;
    ActiveRun& operator=(const ActiveRun&) = delete;
    ~ActiveRun() { --tracker_.running_; }

    bool is_shared() const { return tracker_.runs_alone_ < kRunsUntilAlone; }

   private:
    ConcurrencyTracker& tracker_;
  };

 private:
  /// The two answers need different graphs, so a short lull does not change it.
  static constexpr int kRunsUntilAlone = 16;

  struct Count {
    explicit Count(const Gpu& /*gpu*/) {}

    std::atomic<int> running = 0;
    std::atomic<std::uint64_t> last_stream = 0;
  };

  std::atomic<int>& running_;
  std::atomic<std::uint64_t>& last_stream_;
  int runs_alone_ = kRunsUntilAlone;
};

}  // namespace steppe::cuda
