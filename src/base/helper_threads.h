#pragma once

#include <functional>
#include <thread>
#include <vector>

namespace steppe {

/// Threads that never end, and that work beside whichever thread wakes them. One thread uses it at a time.
class HelperThreads {
 public:
  /// Starts as many of `count` as the system allows. `serve` must not return.
  HelperThreads(int count, const std::function<void()>& serve);

  bool empty() const { return threads_.empty(); }
  /// Call it before waking them. When no core looks idle, the system is apt to wake a thread on its waker's core, where
  /// the two only take turns.
  void keep_off_this_core();

 private:
  std::vector<std::thread::native_handle_type> threads_;
  int avoided_core_ = -1;
};

}  // namespace steppe
