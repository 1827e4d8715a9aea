// Runs that were left on the caller's stream.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/runtime/failure_report.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// The end of one such run. It needs neither the run's execution context nor its stream. Any thread may use it.
class QueuedRun final : public RunHandle::State {
 public:
  /// The host's half of a download to pageable memory.
  struct HostCopy {
    Tensor from;
    Tensor to;
  };
  struct Parts {
    /// The caller's tensors and the pinned memory that the run's work uses.
    std::vector<Tensor> used;
    std::vector<HostCopy> host_copies;
    FailureReport report;
  };

  /// `last_stream` is that of `ConcurrencyTracker`.
  QueuedRun(const Gpu& gpu, Owned<CUevent> end, Parts parts, std::uint64_t stream,
            std::atomic<std::uint64_t>& last_stream);

  bool is_done() override;
  void wait() override;

  // For these, the GPU's context must be current.
  /// A fault of the GPU counts as an end.
  bool has_ended() const noexcept;
  void wait_for_end() const;
  void wait_for_end_uninterruptibly() const noexcept;
  /// After its end. The caller must hold no lock, since the owner of a tensor may need Python's GIL.
  void drop_tensors() noexcept;

 private:
  const Gpu& gpu_;
  const Owned<CUevent> end_;
  const std::uint64_t stream_;
  std::atomic<std::uint64_t>& last_stream_;
  const FailureReport report_;
  std::mutex mutex_;
  std::vector<Tensor> used_;
  std::vector<HostCopy> host_copies_;
};

/// The runs of one execution context that may not have ended. They are all on one stream. One thread uses it at a time,
/// with the GPU's context current.
class RunQueue {
 public:
  /// More would only hold more of the caller's tensors: the GPU has work for as long as the host is one run ahead.
  static constexpr std::size_t kMaxRuns = 32;

  bool empty() const { return runs_.empty(); }
  /// The id of their stream.
  std::uint64_t stream() const { return stream_; }
  bool has_ended() const { return runs_.empty() || runs_.back()->has_ended(); }

  /// Lets go of the runs that have ended, and waits for the oldest if there is no room for one more.
  void make_room();
  /// After `make_room`, this does not throw.
  void push(std::shared_ptr<QueuedRun> run, std::uint64_t stream);
  /// Waits for them all, and lets go of them.
  void drain() noexcept;

 private:
  void pop();

  std::vector<std::shared_ptr<QueuedRun>> runs_;  ///< The oldest first.
  std::uint64_t stream_ = 0;
};

}  // namespace steppe::cuda
