#include "stream.h"

#include <atomic>
#include <chrono>
#include <cstring>
#include <optional>
#include <thread>
#include <utility>

#include "capture.h"
#include "launch.h"
#include "regions.h"

namespace steppe::host_gpu {
namespace {

std::atomic<std::chrono::steady_clock::time_point> stall_end;

std::uint64_t streams_made = 0;
std::atomic<int> copied_bytes = 0;
/// Those that found a non-blocking stream busy, since work was last queued on any stream.
int queries_since_work = 0;

bool is_stalled() { return std::chrono::steady_clock::now() < stall_end.load(); }

void sit_out_stall() {
  while (is_stalled()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

struct Stream {
  struct Work {
    std::function<void()> run;
    bool is_kernel = false;
  };

  void advance_to(std::uint64_t position) {
    if (done < position && is_blocking) sit_out_stall();
    for (; done < position; ++done) {
      const Work work = std::move(queue.front());
      queue.pop_front();
      if (!work.is_kernel) unfinished.clear();
      try {
        if (!failure) work.run();
      } catch (const Refusal& refusal) {
        // The engine ignores errors while it cleans up, so they are printed as well.
        fmt::print(stderr, "host GPU: {}\n", refusal.why);
        failure = refusal;
      }
    }
  }

  /// A real fault spoils the whole context. Here it is reported once, and other tests can go on.
  void wait_until(std::uint64_t position) {
    if (position > done) advance_to(position);
    if (position == done) unfinished.clear();
    if (!failure) return;
    advance_to(end());
    throw *std::exchange(failure, std::nullopt);
  }

  /// A query does the work as a wait would, unless the GPU is stalled. On a non-blocking stream, only polling does.
  void query(std::uint64_t position) {
    constexpr int kQueriesOfAPoll = 16;
    if (position > done && (is_blocking ? is_stalled() : ++queries_since_work < kQueriesOfAPoll))
      refuse(CUDA_ERROR_NOT_READY, "the work has not ended");
    wait_until(position);
  }

  std::uint64_t end() const { return done + queue.size(); }

  /// -1 for the default stream, which serves every device.
  int device = -1;
  /// It follows the default stream.
  bool is_blocking = true;
  std::uint64_t id = ++streams_made;
  std::deque<Work> queue;
  std::uint64_t done = 0;
  std::optional<Refusal> failure;
  /// What may still be running when a kernel that overlaps the last one starts.
  Overlap::Launches unfinished;
};
using Streams = Handles<CUstream, Stream>;

struct Event {
  std::shared_ptr<Stream> stream;
  std::uint64_t position = 0;
};
using Events = Handles<CUevent, Event>;

const std::shared_ptr<Stream>& find_stream(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) return Streams::find(handle);
  static CUstream standard = Streams::add(std::make_shared<Stream>());
  current_device();
  return Streams::find(standard);
}

void require_accessible(CUdeviceptr address, std::size_t bytes) {
  if (is_accessible(address, bytes)) return;
  refuse(CUDA_ERROR_INVALID_VALUE, "{} bytes do not fit at {}", bytes, locate(address));
}

bool is_on_host(CUdeviceptr address) {
  const Region* region = find_region(address);
  return region == nullptr || region->kind == Region::Kind::kPinned;
}

void* pointer_to(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

}  // namespace

Outcome run_or_refuse(const Grid& grid, const Overlap& overlap) {
  Outcome outcome = run_grid(grid, overlap);
  if (!outcome.fault.empty()) throw Refusal{CUDA_ERROR_LAUNCH_FAILED, outcome.fault};
  return outcome;
}

void enqueue(CUstream stream, std::function<void()> work) {
  if (capture_work(stream, work)) return;
  queries_since_work = 0;
  find_stream(stream)->queue.push_back({std::move(work)});
}

void enqueue_kernel(CUstream handle, Grid grid, bool overlaps) {
  require_not_captured(handle, "cuLaunchKernelEx, whose capture is not emulated,");
  queries_since_work = 0;
  Stream* stream = find_stream(handle).get();
  require(stream->device < 0 || &chips()[stream->device] == grid.chip, "the stream is on another device");
  const auto run = [stream, overlaps, grid = std::move(grid)] {
    if (!overlaps) stream->unfinished.clear();
    const Outcome outcome = run_or_refuse(grid, {.at_start = stream->unfinished});
    if (!outcome.triggered_early) stream->unfinished.clear();
    stream->unfinished[outcome.serial] = grid.name;
  };
  stream->queue.push_back({run, /*is_kernel=*/true});
}

void finish_all_streams() {
  for (const auto& [handle, stream] : Streams::live()) stream->advance_to(stream->end());
}

}  // namespace steppe::host_gpu

using namespace steppe::host_gpu;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return call([&] {
    *stream = Streams::add(
        std::make_shared<Stream>(Stream{.device = current_device(), .is_blocking = flags != CU_STREAM_NON_BLOCKING}));
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return call([&] {
    Stream& stream = *Streams::find(handle);
    stream.advance_to(stream.end());
    Streams::remove(handle);
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return call([&] {
    require_not_captured(handle, "cuStreamGetId");
    *id = find_stream(handle)->id;
  });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* context) {
  return call([&] {
    require_not_captured(handle, "cuStreamGetCtx");
    const int device = find_stream(handle)->device;
    *context = reinterpret_cast<CUcontext>(std::uintptr_t{1} + (device < 0 ? current_device() : device));
  });
}

/// For tests: how much of a stream's work is still to be done.
extern "C" [[gnu::visibility("default")]] int count_queued_work(CUstream handle) {
  int count = -1;
  call([&] { count = static_cast<int>(find_stream(handle)->queue.size()); });
  return count;
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call([&] {
    require_capture_allows("cuStreamSynchronize");
    require_not_captured(handle, "cuStreamSynchronize");
    end_batch();
    Stream& stream = *find_stream(handle);
    stream.wait_until(stream.end());
  });
}

/// For tests: blocking streams do no work for this long, as behind a slow kernel on the default stream.
extern "C" [[gnu::visibility("default")]] void stall_for_milliseconds(int count) {
  stall_end = std::chrono::steady_clock::now() + std::chrono::milliseconds(count);
}

CUresult cuStreamQuery(CUstream handle) {
  return call([&] {
    require_capture_allows("cuStreamQuery");
    require_not_captured(handle, "cuStreamQuery");
    end_batch();
    Stream& stream = *find_stream(handle);
    stream.query(stream.end());
  });
}

CUresult cuEventQuery(CUevent handle) {
  return call([&] {
    require_capture_allows("cuEventQuery");
    const Event& event = *Events::find(handle);
    if (event.stream) event.stream->query(event.position);
  });
}

CUresult cuCtxSynchronize() {
  return call([] {
    require_no_capture("cuCtxSynchronize");
    current_device();
    finish_all_streams();
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return call([&] {
    current_device();
    *event = Events::add(std::make_shared<Event>());
  });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { Events::remove(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call([&] {
    require_not_captured(stream, "cuEventRecord, whose capture is not emulated,");
    *Events::find(event) = {find_stream(stream), find_stream(stream)->end()};
  });
}

CUresult cuEventSynchronize(CUevent handle) {
  return call([&] {
    require_capture_allows("cuEventSynchronize");
    const Event& event = *Events::find(handle);
    if (event.stream) event.stream->wait_until(event.position);
  });
}

/// For tests: the bytes of the copies that were queued since the last call.
extern "C" [[gnu::visibility("default")]] int take_copied_bytes() { return copied_bytes.exchange(0); }

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream handle) {
  return call([&] {
    Stream& stream = *find_stream(handle);
    if (bytes == 0) return;
    copied_bytes += static_cast<int>(bytes);
    const bool to_pageable = !find_region(to);
    const bool waits = to_pageable || (is_on_host(to) && is_on_host(from));
    if (waits || !find_region(from)) require_not_captured(handle, "a copy that the host takes part in");
    // A pageable source may be reused as soon as the call returns.
    std::string staged;
    if (!to_pageable) require_accessible(to, bytes);
    if (find_region(from)) {
      require_accessible(from, bytes);
    } else {
      staged.assign(static_cast<const char*>(pointer_to(from)), bytes);
    }
    enqueue(handle, [=, staged = std::move(staged)] {
      if (!to_pageable) require_accessible(to, bytes);
      if (staged.empty()) require_accessible(from, bytes);
      std::memmove(pointer_to(to), staged.empty() ? pointer_to(from) : staged.data(), bytes);
    });
    if (waits) stream.wait_until(stream.end());
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, std::size_t bytes, CUstream stream) {
  return call([&] {
    require_accessible(to, bytes);
    enqueue(stream, [=] {
      require_accessible(to, bytes);
      std::memset(pointer_to(to), value, bytes);
    });
  });
}
