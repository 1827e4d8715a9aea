#pragma once

#include <chrono>

#include "gil.h"
#include "steppe/interrupt.h"

namespace steppe::python {

/// Releases the GIL for a long call, which Ctrl-C can then end. So can `terminate` of the RunOptions in `options`.
class Interruptible {
 public:
  explicit Interruptible(nanobind::handle options = Py_None) : options_(options) {}

 private:
  using Clock = std::chrono::steady_clock;
  /// Taking the GIL from a busy thread takes 5 ms, in which the call stands still.
  static constexpr std::chrono::milliseconds kInterval{100};

  void check() {
    if (Clock::now() < due_) return;
    due_ = Clock::now() + kInterval;
    if (Py_IsInitialized() == 0) throw Error(ErrorKind::kRunFailed, "the run was stopped, because Python is exiting");
    const Locked locked;
    if (PyErr_CheckSignals() != 0) throw nanobind::python_error();
    if (!options_.is_none() && nanobind::bool_(options_.attr("terminate"))) {
      throw Error(ErrorKind::kRunFailed, "the run was stopped, because RunOptions.terminate is set");
    }
  }

  nanobind::handle options_;
  Clock::time_point due_ = Clock::now() + kInterval;
  InterruptCheck check_{[this] { check(); }};
  Unlocked unlocked_;
};

}  // namespace steppe::python
