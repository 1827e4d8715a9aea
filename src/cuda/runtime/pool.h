#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "cuda/driver/memory.h"
#include "plan/arena_layout.h"
#include "steppe/tensor.h"

namespace steppe::cuda {

/// Memory for tensors that callers own, cut from slabs and reused: the driver takes about a millisecond to allocate
/// GPU memory, and longer to pin host memory than to fill it.
class Pool {
 public:
  using Source = Memory (*)(const Gpu&, std::size_t);

  /// It never holds more than `limit` bytes.
  Pool(const Gpu& gpu, Source source, std::size_t limit) : gpu_(gpu), source_(source), limit_(limit) {}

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

/// The process's pools for one GPU; see `shared_on`. Callers make its context current.
struct Pools {
  explicit Pools(const Gpu& gpu);

  Tensor device_tensor(DType dtype, std::vector<std::int64_t> shape);
  /// In pinned memory, unless it is small or callers hold too much of that already.
  Tensor host_tensor(DType dtype, std::vector<std::int64_t> shape);

  const Gpu& gpu;
  Pool device;
  Pool pinned;
};

}  // namespace steppe::cuda
