#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "steppe/session.h"

namespace steppe::ort {

/// What one thread has left on `user_compute_stream`. ONNX Runtime knows nothing of that stream, so its copies to and
/// from the GPU wait here first.
class StreamOrder {
 public:
  static StreamOrder& of_thread();

  /// ONNX Runtime starts a run on this thread. Returns the errors of the earlier runs that have ended unchecked.
  std::vector<std::string> begin_run(Device device, void* stream, bool skips_wait);
  void end_run() { run_.reset(); }
  /// Waits for a fused node's work, unless this thread's run has asked for no wait.
  void add(RunHandle handle);
  /// Waits for the stream of this thread's run, and for the runs that it left in flight. Throws their first error.
  void wait();

 private:
  struct Run {
    Device device;
    void* stream;
    bool skips_wait;
  };

  void check_oldest();

  std::optional<Run> run_;
  std::deque<RunHandle> unchecked_;
};

}  // namespace steppe::ort
