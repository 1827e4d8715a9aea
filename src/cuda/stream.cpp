#include "cuda/stream.h"

#include <algorithm>
#include <utility>

#include "base/fast_copy.h"
#include "plan/arena_layout.h"
#include "plan/run_log.h"

namespace steppe::cuda {
namespace {

constexpr std::size_t kChunkBytes = 2 << 20;

bool is_known_to_driver(const std::byte* address) {
  unsigned type = 0;
  // The singular form fails on ordinary memory, which compute-sanitizer would report as an error.
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* value = &type;
  const CUresult result = driver().cuPointerGetAttributes(1, &attribute, &value, device_pointer(address));
  return result == CUDA_SUCCESS && type != 0;
}

bool needs_staging(const void* host, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(host);
  return bytes < Stream::kSmallCopyBytes || !is_known_to_driver(first) || !is_known_to_driver(first + bytes - 1);
}

}  // namespace

Owned<CUstream> create_stream(const Gpu& gpu, unsigned flags) {
  CUstream stream = nullptr;
  check(driver().cuStreamCreate(&stream, flags), "make a stream");
  return own(gpu, stream, driver().cuStreamDestroy);
}

Stream::Stream(const Gpu& gpu) : gpu_(gpu), handle_(create_stream(gpu, CU_STREAM_DEFAULT)) {}

CUresult Stream::launch(Call& call) {
  return launch_thread_ && launch_thread_->take(call) ? CUDA_SUCCESS : submit(call, handle_.get());
}

void Stream::use_launch_thread(LaunchThread::Complain complain) {
  launch_thread_ = LaunchThread::try_to_lease(gpu_, handle_.get(), std::move(complain));
}

void Stream::end_launches() {
  if (const LaunchThread::Lease thread = std::move(launch_thread_)) thread->flush();
}

void Stream::upload(const void* from, void* to, std::size_t bytes) {
  const ActivityScope activity(Activity::kUploading, bytes);
  if (!needs_staging(from, bytes)) return copy(from, to, bytes);
  for (std::size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    std::byte* staged = stage(piece);
    fast_copy(static_cast<const std::byte*>(from) + done, staged, piece);
    copy(staged, static_cast<std::byte*>(to) + done, piece);
  }
}

void Stream::download(const void* from, void* to, std::size_t bytes) {
  const ActivityScope activity(Activity::kDownloading, bytes);
  if (!needs_staging(to, bytes)) return copy(from, to, bytes);
  for (std::size_t done = 0, piece = 0; done < bytes; done += piece) {
    piece = bytes - done;
    std::byte* staged = stage(piece);
    copy(static_cast<const std::byte*>(from) + done, staged, piece);
    chunks_[current_].deliveries.push_back({staged, static_cast<std::byte*>(to) + done, piece});
  }
}

void Stream::copy(const void* from, void* to, std::size_t bytes) {
  if (bytes > 0)
    check(driver().cuMemcpyAsync(device_pointer(to), device_pointer(from), bytes, handle()), "copy memory");
}

void Stream::poison(void* address, std::size_t bytes) {
  if (bytes > 0) check(driver().cuMemsetD8Async(device_pointer(address), 0xff, bytes, handle()), "fill memory");
}

void Stream::wait() {
  const ActivityScope activity(Activity::kWaiting);
  // The driver spins here, unless the application has asked it to sleep or has more contexts than cores.
  check(driver().cuStreamSynchronize(handle()), "finish its work");
  for (Chunk& chunk : chunks_) chunk.empty();
  current_ = 0;
}

void Stream::abandon() noexcept {
  launch_thread_.reset();
  started_driver().cuStreamSynchronize(handle_.get());
  for (Chunk& chunk : chunks_) {
    chunk.deliveries.clear();
    chunk.used = 0;
  }
  current_ = 0;
}

void Stream::Chunk::empty() {
  for (const Delivery& delivery : deliveries) {
    const ActivityScope activity(Activity::kDownloading);
    fast_copy(delivery.from, delivery.to, delivery.bytes);
  }
  deliveries.clear();
  used = 0;
}

std::byte* Stream::stage(std::size_t& bytes) {
  const Driver& api = driver();
  if (chunks_[current_].used == kChunkBytes) {
    check(api.cuEventRecord(chunks_[current_].drained.get(), handle()), "mark a copy");
    current_ = (current_ + 1) % chunks_.size();
    if (Chunk& oldest = chunks_[current_]; oldest.used != 0) {
      check(api.cuEventSynchronize(oldest.drained.get()), "finish a copy");
      oldest.empty();
    }
  }
  Chunk& chunk = chunks_[current_];
  if (!chunk.memory) {
    CUevent event = nullptr;
    check(api.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event");
    chunk.drained = own(gpu_, event, api.cuEventDestroy);
    chunk.memory = pinned_memory(gpu_, kChunkBytes);
  }
  std::byte* room = chunk.memory.get() + chunk.used;
  bytes = std::min(bytes, kChunkBytes - chunk.used);
  chunk.used += ArenaLayout::padded(bytes);
  return room;
}

}  // namespace steppe::cuda
