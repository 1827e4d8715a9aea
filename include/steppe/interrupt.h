#pragma once

#include <chrono>
#include <functional>

#include "steppe/error.h"

namespace steppe {

/// While it lives, this thread calls `check` about every 20 ms as it loads, compiles or runs a model. If that throws,
/// the call ends with that exception, and the session stays usable.
class STEPPE_API InterruptCheck {
 public:
  explicit InterruptCheck(std::function<void()> check);
  InterruptCheck(const InterruptCheck&) = delete;
  InterruptCheck& operator=(const InterruptCheck&) = delete;
  ~InterruptCheck();

  /// Calls the thread's latest check, if it has one that is due.
  static void poll();

 private:
  std::function<void()> check_;
  InterruptCheck* outer_;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace steppe
