// Guards for the GIL that let a process exit while its daemon threads are in Steppe.
#pragma once

#include <nanobind/nanobind.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace steppe::python {

/// Before 3.14, Python ends a thread that asks for the GIL at exit by unwinding its stack, which in nanobind's guards
/// aborts the process. Such a thread sleeps here instead, until the process has ended.
template <class Take>
auto take_gil_or_sleep(Take take) {
  try {
    return take();
  } catch (...) {
    while (true) std::this_thread::sleep_for(std::chrono::hours(1));
  }
}

/// Releases the GIL for as long as it lives.
class Unlocked {
 public:
  Unlocked() { ++threads_; }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    --threads_;
    take_gil_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

  /// For when Python has exited, which interrupts its daemon threads' calls. The exit handlers that follow free code
  /// that those may still be running, such as oneDNN's kernels. It gives up on a call that cannot be interrupted.
  static void wait_for_threads() {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(2);
    while (threads_ > 0 && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

 private:
  static inline std::atomic<int> threads_ = 0;

  PyThreadState* state_ = PyEval_SaveThread();
};

/// Holds the GIL for as long as it lives.
class Locked {
 public:
  Locked() = default;
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_ = take_gil_or_sleep([] { return PyGILState_Ensure(); });
};

}  // namespace steppe::python
