// Guards for the GIL that let a process exit while its daemon threads are in Steppe.
#pragma once

#include <nanobind/nanobind.h>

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
  Unlocked() = default;
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() {
    take_gil_or_sleep([this] { PyEval_RestoreThread(state_); });
  }

 private:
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
