#include "cuda/runtime/launch_thread.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "base/system.h"
#include "steppe/interrupt.h"

namespace steppe::cuda {
namespace {

/// Long enough for a run to stage its inputs, or to read a value back.
constexpr std::chrono::microseconds kWakefulness{200};

}  // namespace

LaunchThread::LaunchThread() : helper_(std::min(core_count() - 1, 1), [this] { serve(); }) {}

LaunchThread::Lease LaunchThread::try_to_lease(const Gpu& gpu, CUstream stream, Complain complain) {
  static auto* const thread = new LaunchThread;  // Never destroyed, since it never stops.
  if (thread->helper_.empty() || thread->is_leased_.exchange(true)) return nullptr;
  thread->helper_.keep_off_this_core();
  thread->gpu_ = &gpu;
  thread->stream_ = stream;
  thread->complain_ = std::move(complain);
  ++thread->leases_;
  thread->leases_.notify_one();
  return Lease(thread);
}

void LaunchThread::Release::operator()(LaunchThread* thread) const noexcept {
  thread->is_dropping_ = true;
  while (!thread->help_with_queue()) continue;
  thread->is_dropping_ = false;
  thread->refusal_ = nullptr;
  thread->is_leased_ = false;
}

bool LaunchThread::take(const Call& call) {
  if (!is_awake_) {
    flush();
    return false;
  }
  const std::uint64_t next = taken_;
  if (next - submitted_ == ring_.size()) flush();
  ring_.at(next % ring_.size()) = call;
  taken_.store(next + 1, std::memory_order_release);
  return true;
}

void LaunchThread::flush() {
  // When the driver's queue is full, each launch waits for a kernel to end.
  while (!help_with_queue()) InterruptCheck::poll();
  if (refusal_) std::rethrow_exception(refusal_);
}

bool LaunchThread::help_with_queue() noexcept {
  if (submitted_ != taken_ && !try_to_submit()) std::this_thread::yield();
  return submitted_ == taken_;
}

bool LaunchThread::try_to_submit() noexcept {
  if (submitted_ == taken_ || is_submitting_.exchange(true)) return false;
  // The lease lasts until `end` is reached. Later calls may be those of another, on another GPU.
  if (const std::uint64_t end = taken_; submitted_ != end) {
    const UsingGpu scope(*gpu_);
    for (std::uint64_t next = submitted_; next != end; submitted_ = ++next) {
      if (refusal_ || is_dropping_) continue;
      Call& call = ring_[next % ring_.size()];
      try {
        if (const CUresult result = submit(call, stream_); result != CUDA_SUCCESS) complain_(result, call);
      } catch (...) {
        refusal_ = std::current_exception();
      }
    }
  }
  is_submitting_ = false;
  return true;
}

void LaunchThread::serve() {
  using Clock = std::chrono::steady_clock;
  for (std::uint32_t served = 0;;) {
    leases_.wait(served);
    served = leases_;
    is_awake_ = true;
    for (auto bedtime = Clock::now() + kWakefulness; Clock::now() < bedtime;) {
      if (try_to_submit()) bedtime = Clock::now() + kWakefulness;
    }
    is_awake_ = false;
  }
}

}  // namespace steppe::cuda
