// How long work heeds the caller's `InterruptCheck`.
#pragma once

#include <atomic>
#include <exception>
#include <functional>

#include "steppe/interrupt.h"

namespace steppe {

/// Whether this thread has a check.
bool is_interruptible();

/// Returns when `is_done` holds, which it asks every 200 µs, and polls meanwhile.
void sleep_until(const std::function<bool()>& is_done);

/// For loops whose iterations take less time than reading the clock does.
class SparsePoll {
 public:
  void operator()() {
    if (++calls_ % 4096 == 0) InterruptCheck::poll();
  }

 private:
  unsigned calls_ = 0;
};

/// What a poll throws inside `with_wrapped_interrupts`.
struct Interrupted {
  std::exception_ptr cause;
};

/// Calls `work`. A check's exception crosses it as `Interrupted`, and leaves it as it was thrown. A check may throw an
/// `Error`, which `work` would otherwise take for one of its own failures.
void with_wrapped_interrupts(const std::function<void()>& work);

/// Lets the threads that share a job fail together. The one that made it goes on polling its own check. The polls of
/// the others throw once any thread has failed or been interrupted.
class SharedFailure {
 public:
  /// Calls `work` on the thread that made this, and keeps the first exception.
  void run_as_owner(const std::function<void()>& work) noexcept;
  /// The same, on another thread.
  void run_as_helper(const std::function<void()>& work) noexcept;
  bool has_failed() const { return has_failed_; }
  /// Once every thread has finished.
  void rethrow() const;

 private:
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr first_;
};

}  // namespace steppe
