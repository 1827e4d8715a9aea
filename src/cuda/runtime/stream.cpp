#include "cuda/runtime/stream.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "base/fast_copy.h"
#include "base/interrupt.h"
#include "plan/arena_layout.h"
#include "plan/run_log.h"

namespace steppe::cuda {
namespace {

constexpr std::size_t kStagingBytes = 2 << 20;

bool is_known_to_driver(const std::byte* address) {
  unsigned type = 0;
  // The singular form fails on ordinary memory, which compute-sanitizer would report as an error.
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* value = &type;
  const CUresult result = driver().cuPointerGetAttributes(1, &attribute, &value, device_pointer(address));
  return result == CUDA_SUCCESS && type != 0;
}

Owned<CUevent> create_event(const Gpu& gpu) {
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
  return own(gpu, event, driver().cuEventDestroy);
}

/// A sleep may end 0.3 ms late, so a short wait spins, as the driver's own does unless the host program says not to.
std::chrono::milliseconds time_to_spin() {
  unsigned flags = 0;
  check(driver().cuCtxGetFlags(&flags), "describe its context");
  return std::chrono::milliseconds((flags & CU_CTX_SCHED_BLOCKING_SYNC) != 0 ? 0 : 100);
}

/// Returns the first answer of `query` that is not CUDA_ERROR_NOT_READY, and polls for interrupts meanwhile.
/// `is_shared` says that other threads are likely to be launching.
template <class Query>
CUresult query_until_ready(const Query& query, bool is_shared) {
  using Clock = std::chrono::steady_clock;
  // It leaves the driver's locks to threads that launch.
  constexpr std::chrono::microseconds kPause{1};
  CUresult result = CUDA_ERROR_NOT_READY;
  const auto is_ready = [&] { return (result = query()) != CUDA_ERROR_NOT_READY; };
  const std::chrono::milliseconds spin_time = time_to_spin();
  // Whatever lies between two queries delays the end of a short wait, so the first follow each other at once.
  constexpr int kPromptQueries = 128;
  for (int i = 0; i < kPromptQueries && spin_time.count() > 0 && !is_shared; ++i) {
    if (is_ready()) return result;
  }
  for (const Clock::time_point spin_end = Clock::now() + spin_time; Clock::now() < spin_end;) {
    if (is_ready()) return result;
    InterruptCheck::poll();
    for (const Clock::time_point next = Clock::now() + kPause; Clock::now() < next;) continue;
  }
  sleep_until(is_ready);
  return result;
}

}  // namespace

Owned<CUstream> create_stream(const Gpu& gpu, unsigned flags) {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, flags), "make a stream");
  return own(gpu, stream, driver().cuStreamDestroy);
}

Owned<CUevent> record_event(const Gpu& gpu, CUstream stream) {
  Owned<CUevent> event = create_event(gpu);
  check(driver().cuEventRecord(event.get(), stream), "mark the end of a run");
  return event;
}

void wait_for_event(CUevent event) {
  const Driver& api = driver();
  check(is_interruptible() ? query_until_ready([&] { return api.cuEventQuery(event); }, /*is_shared=*/true)
                           : api.cuEventSynchronize(event),
        "finish its work");
}

Stream::Stream(const Gpu& gpu) : gpu_(gpu), own_(create_stream(gpu, CU_STREAM_DEFAULT)), handle_(own_.get()) {}

CUresult Stream::launch(KernelCall& call) {
  const CUresult result = launch_thread_ && launch_thread_->take(call) ? CUDA_SUCCESS : submit(call, handle_);
  if (gpu_.is_under_wddm) flush_batched_launches();
  return result;
}

// WDDM's driver may hold launches back until the host asks about the stream, which would leave the GPU idle while the
// host prepares a whole run. Each flush is a system call, so they grow rarer: after 8, 16, 32 and so on.
void Stream::flush_batched_launches() {
  constexpr std::size_t kFirstBatch = 8;
  ++launches_since_wait_;
  if (launches_since_wait_ >= kFirstBatch && std::has_single_bit(launches_since_wait_))
    driver().cuStreamQuery(handle_);  // The wait at the run's end reports any error.
}

void Stream::use_launch_thread(LaunchThread::ErrorHandler on_error) {
  if (handle_ == CU_STREAM_PER_THREAD) return;  // On that thread, it would mean another stream.
  launch_thread_ = LaunchThread::try_to_acquire(gpu_, handle_, std::move(on_error));
}

void Stream::end_launches() {
  if (const LaunchThread::Lease thread = std::move(launch_thread_)) thread->flush();
}

bool Stream::copies_in_place(const void* host, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(host);
  return bytes >= kSmallCopyBytes && is_known_to_driver(first) && is_known_to_driver(first + bytes - 1);
}

void Stream::upload(const void* from, void* to, std::size_t bytes) {
  const ActivityScope activity(Activity::kUploading, bytes);
  if (copies_in_place(from, bytes)) return copy(from, to, bytes);
  for (std::size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    std::byte* staged = stage(piece);
    fast_copy(static_cast<const std::byte*>(from) + done, staged, piece);
    copy(staged, static_cast<std::byte*>(to) + done, piece);
  }
}

void Stream::download(const void* from, void* to, std::size_t bytes) {
  const ActivityScope activity(Activity::kDownloading, bytes);
  if (copies_in_place(to, bytes)) return copy(from, to, bytes);
  for (std::size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    std::byte* staged = stage(piece);
    copy(static_cast<const std::byte*>(from) + done, staged, piece);
    staging_[current_].host_copies.push_back({staged, static_cast<std::byte*>(to) + done, piece});
  }
}

void Stream::copy(const void* from, void* to, std::size_t bytes) {
  if (bytes > 0)
    check(driver().cuMemcpyAsync(device_pointer(to), device_pointer(from), bytes, handle()), "copy memory");
}

void Stream::poison(void* address, std::size_t bytes) {
  if (bytes > 0) check(driver().cuMemsetD8Async(device_pointer(address), 0xff, bytes, handle()), "fill memory");
}

// Nothing can interrupt the driver's own waits.
template <class Handle>
void Stream::wait_for(Handle handle, CUresult (*query)(Handle), CUresult (*synchronize)(Handle), const char* what) {
  try {
    InterruptCheck::poll();
    check(is_interruptible() ? query_until_ready([&] { return query(handle); }, is_shared_) : synchronize(handle),
          what);
  } catch (...) {
    for (StagingBuffer& buffer : staging_) buffer.host_copies.clear();
    throw;
  }
}

void Stream::wait() {
  const ActivityScope activity(Activity::kWaiting);
  wait_for(handle(), driver().cuStreamQuery, driver().cuStreamSynchronize, "finish its work");
  for (StagingBuffer& buffer : staging_) buffer.flush();
  current_ = 0;
  launches_since_wait_ = 0;
}

void Stream::abandon() noexcept {
  launch_thread_.reset();
  started_driver().cuStreamSynchronize(handle_);
  forget_copies();
}

Owned<CUevent> Stream::abandon_running() {
  launch_thread_.reset();
  forget_copies();
  return record_event(gpu_, handle_);
}

void Stream::forget_copies() {
  for (StagingBuffer& buffer : staging_) {
    buffer.host_copies.clear();
    buffer.used = 0;
  }
  current_ = 0;
}

void Stream::StagingBuffer::flush() {
  for (const HostCopy& pending : host_copies) {
    const ActivityScope activity(Activity::kDownloading);
    fast_copy(pending.from, pending.to, pending.bytes);
  }
  host_copies.clear();
  used = 0;
}

std::byte* Stream::stage(std::size_t& bytes) {
  const Driver& api = driver();
  if (staging_[current_].used == kStagingBytes) {
    check(api.cuEventRecord(staging_[current_].copied.get(), handle()), "mark a copy");
    current_ = (current_ + 1) % staging_.size();
    if (StagingBuffer& oldest = staging_[current_]; oldest.used != 0) {
      wait_for(oldest.copied.get(), api.cuEventQuery, api.cuEventSynchronize, "finish a copy");
      oldest.flush();
    }
  }
  StagingBuffer& buffer = staging_[current_];
  if (!buffer.memory) {
    buffer.copied = create_event(gpu_);
    buffer.memory = pinned_memory(gpu_, kStagingBytes);
  }
  std::byte* room = buffer.memory.get() + buffer.used;
  bytes = std::min(bytes, kStagingBytes - buffer.used);
  buffer.used += ArenaLayout::padded(bytes);
  return room;
}

}  // namespace steppe::cuda
