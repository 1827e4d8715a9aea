// Memory from the driver. Callers make the GPU's context current.
#pragma once

#include <cstddef>
#include <vector>

#include "cuda/driver/budget.h"
#include "cuda/driver/gpu.h"

namespace steppe::cuda {

using Memory = Owned<std::byte*>;

/// Null when the GPU has no room.
Memory try_device_memory(const Gpu& gpu, std::size_t bytes);
/// Page-locked host memory that kernels can address too. Null when the system refuses it.
Memory try_pinned_memory(const Gpu& gpu, std::size_t bytes);

Memory device_memory(const Gpu& gpu, std::size_t bytes, const char* purpose);
Memory pinned_memory(const Gpu& gpu, std::size_t bytes);

/// `purpose` completes "the GPU has no room for", as "the weights" does.
[[noreturn]] void fail_for_room(const Gpu& gpu, std::size_t bytes, const char* purpose);

/// What to ask the driver for when `bytes` are needed: a little more, so that slowly growing needs ask seldom.
std::size_t with_headroom(std::size_t bytes, std::size_t granularity);

/// GPU memory that grows without moving, so that recorded graphs and tensor maps stay valid.
class Arena {
 public:
  Arena(const Gpu& gpu, Budget& budget) : gpu_(gpu), share_(budget) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena() { release(); }

  std::byte* start() const { return start_; }
  std::size_t size() const { return ends_.empty() ? 0 : ends_.back(); }
  /// Makes at least the first `bytes` usable. Kernels may be running on what is there already.
  void grow_to(std::size_t bytes);
  /// Gives everything back. Nothing may be using it.
  void release();

 private:
  void reserve();
  bool try_to_map(std::size_t end);

  const Gpu& gpu_;
  Budget::Share share_;
  std::byte* start_ = nullptr;
  std::size_t granularity_ = 0;
  std::size_t reserved_ = 0;
  std::vector<std::size_t> ends_;  ///< Of each mapping.
};

}  // namespace steppe::cuda
