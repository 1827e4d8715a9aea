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
constexpr std::chrono::microseconds kSpinTime{200};

}  // namespace

LaunchThread::LaunchThread() : helper_(std::min(core_count() - 1, 1), [this] { serve(); }) {}

LaunchThread::Lease LaunchThread::try_to_acquire(const Gpu& gpu, CUstream stream, ErrorHandler on_error) {
  static auto* const thread = new LaunchThread;  // Never destroyed, since it never stops.
  if (thread->helper_.empty() || thread->is_leased_.exchange(true)) return nullptr;
  thread->helper_.keep_off_this_core();
  thread->gpu_ = &gpu;
  thread->stream_ = stream;
  thread->on_error_ = std::move(on_error);
  ++thread->leases_;
  thread->leases_.notify_one();
  return Lease(thread);
}

void LaunchThread::Release::operator()(LaunchThread* thread) const noexcept {
  thread->is_discarding_ = true;
  while (!thread->drain_some()) continue;
  thread->is_discarding_ = false;
  thread->error_ = nullptr;
  thread->is_leased_ = false;
}

bool LaunchThread::take(const KernelCall& call) {
  if (!is_polling_) {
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
  while (!drain_some()) InterruptCheck::poll();
  if (error_) std::rethrow_exception(error_);
}

bool LaunchThread::drain_some() noexcept {
  if (submitted_ != taken_ && !try_to_submit()) std::this_thread::yield();
  return submitted_ == taken_;
}

bool LaunchThread::try_to_submit() noexcept {
  if (submitted_ == taken_ || is_submitting_.exchange(true)) return false;
  // The lease lasts until `end` is reached. Later calls may be those of another, on another GPU.
  if (const std::uint64_t end = taken_; submitted_ != end) {
    const UsingGpu scope(*gpu_);
    for (std::uint64_t next = submitted_; next != end; submitted_ = ++next) {
      if (error_ || is_discarding_) continue;
      KernelCall& call = ring_[next % ring_.size()];
      try {
        if (const CUresult result = submit(call, stream_); result != CUDA_SUCCESS) on_error_(result, call);
      } catch (...) {
        error_ = std::current_exception();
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
    is_polling_ = true;
    for (auto spin_end = Clock::now() + kSpinTime; Clock::now() < spin_end;) {
      if (try_to_submit()) spin_end = Clock::now() + kSpinTime;
    }
    is_polling_ = false;
  }
}

}  // namespace steppe::cuda
