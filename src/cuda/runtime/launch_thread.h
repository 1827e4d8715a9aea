#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>

#include "base/helper_threads.h"
#include "cuda/driver/gpu.h"
#include "cuda/runtime/kernel_call.h"

namespace steppe::cuda {

/// Hands launches to the driver while a run prepares the next, since each of the two takes microseconds. The process
/// has one, which serves one run at a time. A run never waits for it to wake: until then it launches for itself.
class LaunchThread {
 public:
  /// Throws the error for a launch that failed. The thread that made the call runs this at once, since the
  /// driver is asked for the cause, and `flush` rethrows it.
  using ErrorHandler = std::function<void(CUresult, const KernelCall&)>;
  struct Release {
    /// Drops the calls that have not reached the driver.
    void operator()(LaunchThread* thread) const noexcept;
  };
  using Lease = std::unique_ptr<LaunchThread, Release>;

  /// Null if another run has it, or there is no core to spare.
  static Lease try_to_acquire(const Gpu& gpu, CUstream stream, ErrorHandler on_error);

  /// Queues the call. Returns false, with nothing left in the queue, if the caller must launch it.
  bool take(const KernelCall& call);
  /// Returns when the driver has every call that was taken.
  void flush();

 private:
  LaunchThread();
  [[noreturn]] void serve();
  /// Returns whether the queue is now empty.
  bool drain_some() noexcept;
  /// Returns false if there was nothing to do, or the other thread is doing it.
  bool try_to_submit() noexcept;

  std::atomic<bool> is_leased_ = false;
  const Gpu* gpu_ = nullptr;
  CUstream stream_ = nullptr;
  ErrorHandler on_error_;
  std::array<KernelCall, 128> ring_;

  // What the two threads write lies in different cache lines.
  alignas(64) std::atomic<std::uint32_t> leases_ = 0;
  std::atomic<bool> is_polling_ = false;
  std::atomic<bool> is_discarding_ = false;
  alignas(64) std::atomic<std::uint64_t> taken_ = 0;
  alignas(64) std::atomic<std::uint64_t> submitted_ = 0;
  std::atomic<bool> is_submitting_ = false;
  std::exception_ptr error_;
  /// Last, since it uses the rest at once.
  HelperThreads helper_;
};

}  // namespace steppe::cuda
