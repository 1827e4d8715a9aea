#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>

#include "cuda/driver/memory.h"
#include "plan/arena_layout.h"

namespace steppe::cuda {

/// Memory for tensors that callers own, cut from slabs and reused: the driver takes about a millisecond to allocate
/// GPU memory, and longer to pin host memory than to fill it.
class MemoryPool {
 public:
  using Source = Memory (*)(const Gpu&, std::size_t);

  /// It never holds more than `limit` bytes.
  MemoryPool(const Gpu& gpu, Source source, std::size_t limit) : gpu_(gpu), source_(source), limit_(limit) {}

  /// Null when there is no room. Any thread may drop the result at any time.
  std::shared_ptr<void> take(std::size_t bytes);
  /// Frees the slabs that are not in use.
  void trim();

 private:
  struct Slab {
    Memory memory;
    std::size_t size = 0;
    ArenaLayout layout;
  };

  Slab* add_slab(std::size_t bytes);
  void give_back(Slab& slab, ArenaLayout::Block block);
  void free_unused_slabs(std::size_t bytes_to_keep);

  const Gpu& gpu_;
  Source source_;
  std::size_t limit_;
  std::mutex mutex_;
  std::list<Slab> slabs_;  ///< The smallest first, so that small tensors leave the large slabs whole.
  std::size_t held_ = 0;
};

/// The process's pool of a GPU's memory. An allocation that finds the GPU full trims it, and tries again.
MemoryPool& device_pool(const Gpu& gpu);

}  // namespace steppe::cuda
