#pragma once

#include <atomic>

#include "cuda/driver/gpu.h"

namespace steppe::cuda {

/// Tells one execution context whether its runs share their GPU with others of this process, of any session.
class Sharing {
 public:
  explicit Sharing(const Gpu& gpu) : running_(shared_on<Count>(gpu).running) {}

  /// A run of that context, which the others see while this lives.
  class Run {
   public:
    explicit Run(Sharing& sharing) : sharing_(sharing) {
      if (sharing.running_++ > 0) {
        sharing.runs_alone_ = 0;
      } else if (sharing.runs_alone_ < kRunsUntilAlone) {
        ++sharing.runs_alone_;
      }
    }
    Run(const Run&) = delete;
    Run& operator=(const Run&) = delete;
    ~Run() { --sharing_.running_; }

    bool is_shared() const { return sharing_.runs_alone_ < kRunsUntilAlone; }

   private:
    Sharing& sharing_;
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
