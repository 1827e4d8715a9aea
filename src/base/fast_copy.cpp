#include "base/fast_copy.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <mutex>
#include <thread>

#include "base/helper_threads.h"
#include "base/system.h"

namespace steppe {
namespace {

constexpr std::size_t kPartBytes = 128 << 10;
constexpr std::size_t kLeastSharedBytes = 1 << 20;
constexpr int kMaxHelpers = 5;
/// A large tensor comes as a series of copies, with less than this between them.
constexpr std::chrono::microseconds kWakefulness{100};

/// The caller copies parts too, and waits only for those that a helper has begun: a helper that is slow to wake costs
/// nothing.
class CopyCrew {
 public:
  /// Returns false if another caller has the crew.
  bool try_to_copy(const std::byte* from, std::byte* to, std::size_t bytes) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return false;
    helpers_.keep_off_this_core();
    from_ = from;
    to_ = to;
    bytes_ = bytes;
    const auto parts = static_cast<int>((bytes + kPartBytes - 1) / kPartBytes);
    unfinished_ = parts;
    unclaimed_ = parts;
    unclaimed_.notify_all();
    copy_parts();
    while (unfinished_ != 0) std::this_thread::yield();
    return true;
  }

 private:
  void copy_parts() {
    for (int part = unclaimed_; part > 0; part = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(part, part - 1)) continue;
      const std::size_t begin = (part - 1) * kPartBytes;
      std::memcpy(to_ + begin, from_ + begin, std::min(kPartBytes, bytes_ - begin));
      --unfinished_;
    }
  }

  [[noreturn]] void help() {
    while (true) {
      copy_parts();
      const auto bedtime = std::chrono::steady_clock::now() + kWakefulness;
      while (unclaimed_ == 0 && std::chrono::steady_clock::now() < bedtime) continue;
      unclaimed_.wait(0);
    }
  }

  std::mutex mutex_;
  const std::byte* from_ = nullptr;
  std::byte* to_ = nullptr;
  std::size_t bytes_ = 0;
  std::atomic<int> unclaimed_ = 0;
  std::atomic<int> unfinished_ = 0;
  /// Last, since they use the rest at once.
  HelperThreads helpers_{std::min(core_count() / 2, kMaxHelpers), [this] { help(); }};
};

}  // namespace

void fast_copy(const std::byte* from, std::byte* to, std::size_t bytes) {
  if (bytes >= kLeastSharedBytes) {
    static auto* const crew = new CopyCrew;  // Never destroyed, like its threads.
    if (crew->try_to_copy(from, to, bytes)) return;
  }
  std::memcpy(to, from, bytes);
}

}  // namespace steppe
