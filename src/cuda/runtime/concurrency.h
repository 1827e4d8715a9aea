#pragma once

#include <atomic>

#include "cuda/driver/gpu.h"

namespace steppe::cuda {

/// Tells one execution context whether its runs share their GPU with others of this process, of any session.
class ConcurrencyTracker {
 public:
  explicit ConcurrencyTracker(const Gpu& gpu) : running_(per_gpu<Count>(gpu).running) {}

  /// A run of that context, which the others see while this lives.
  class ActiveRun {
   public:
    explicit ActiveRun(ConcurrencyTracker& tracker) : tracker_(tracker) {
      if (tracker.running_++ > 0) {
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
  };

  std::atomic<int>& running_;
  int runs_alone_ = kRunsUntilAlone;
};

}  // namespace steppe::cuda
