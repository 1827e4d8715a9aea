#include "cuda/runtime/queued_run.h"

#include <utility>

#include "base/fast_copy.h"
#include "cuda/backend.h"
#include "cuda/runtime/stream.h"

namespace steppe::cuda {

QueuedRun::QueuedRun(const Gpu& gpu, Owned<CUevent> end, Parts parts, std::uint64_t stream,
                     std::atomic<std::uint64_t>& last_stream)
    : gpu_(gpu),
      end_(std::move(end)),
      stream_(stream),
      last_stream_(last_stream),
      report_(std::move(parts.report)),
      used_(std::move(parts.used)),
      host_copies_(std::move(parts.host_copies)) {}

bool QueuedRun::is_done() {
  require_not_forked();
  const UsingGpu scope(gpu_);
  if (!has_ended()) return false;
  drop_tensors();
  return true;
}

void QueuedRun::wait() {
  require_not_forked();
  {
    const UsingGpu scope(gpu_);
    wait_for_end();
  }
  std::uint64_t own_stream = stream_;
  last_stream_.compare_exchange_strong(own_stream, 0);
  drop_tensors();
  report_.raise(/*clears=*/false);
  std::vector<HostCopy> made;  // Declared before the lock, for the reason given at `drop_tensors`.
  const std::lock_guard lock(mutex_);
  made.swap(host_copies_);
  for (const auto& [from, to] : made) fast_copy(from.data_as<std::byte>(), to.data_as<std::byte>(), from.bytes());
}

bool QueuedRun::has_ended() const noexcept { return started_driver().cuEventQuery(end_.get()) != CUDA_ERROR_NOT_READY; }

void QueuedRun::wait_for_end() const { wait_for_event(end_.get()); }

void QueuedRun::wait_for_end_uninterruptibly() const noexcept { started_driver().cuEventSynchronize(end_.get()); }

void QueuedRun::drop_tensors() noexcept {
  std::vector<Tensor> dropped;
  const std::lock_guard lock(mutex_);
  dropped.swap(used_);
}

void RunQueue::make_room() {
  runs_.reserve(kMaxRuns);
  if (runs_.size() == kMaxRuns) {
    runs_.front()->wait_for_end();
    pop();
  }
  while (!runs_.empty() && runs_.front()->has_ended()) pop();
}

void RunQueue::push(std::shared_ptr<QueuedRun> run, std::uint64_t stream) {
  runs_.push_back(std::move(run));
  stream_ = stream;
}

void RunQueue::drain() noexcept {
  if (!runs_.empty()) runs_.back()->wait_for_end_uninterruptibly();
  while (!runs_.empty()) pop();
}

void RunQueue::pop() {
  runs_.front()->drop_tensors();
  runs_.erase(runs_.begin());
}

}  // namespace steppe::cuda
