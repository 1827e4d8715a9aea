#include "cuda/driver/memory_pool.h"

#include <algorithm>

namespace steppe::cuda {
namespace {

constexpr std::size_t kSlabGranularity = 2 << 20;
/// What stays for later runs when a caller drops many tensors, unless single tensors are larger.
constexpr std::size_t kMaxUnusedBytes = 512 << 20;

struct DevicePool : MemoryPool {
  explicit DevicePool(const Gpu& gpu) : MemoryPool(gpu, try_device_memory, gpu.memory_bytes) {}
};

}  // namespace

std::shared_ptr<void> MemoryPool::take(std::size_t bytes) {
  if (bytes > limit_) return nullptr;
  Slab* home = nullptr;
  ArenaLayout::Block block;
  {
    const std::lock_guard lock(mutex_);
    for (auto slab = slabs_.begin(); slab != slabs_.end() && home == nullptr; ++slab) {
      block = slab->layout.take(bytes);
      if (block.end <= slab->size) {
        home = &*slab;
      } else {
        slab->layout.give_back(block);
      }
    }
    if (home == nullptr) {
      home = add_slab(bytes);
      if (home == nullptr) return nullptr;
      block = home->layout.take(bytes);
    }
  }
  return {home->memory.get() + block.begin, [this, home, block](void*) { give_back(*home, block); }};
}

void MemoryPool::trim() {
  const std::lock_guard lock(mutex_);
  free_unused_slabs(0);
}

MemoryPool::Slab* MemoryPool::add_slab(std::size_t bytes) {
  // They are all too small. Keeping them would leave one of each size that an output has ever grown through.
  free_unused_slabs(0);
  const std::size_t least = ArenaLayout::padded(bytes);
  for (const std::size_t size : {with_headroom(least, kSlabGranularity), least}) {
    if (held_ + size > limit_) continue;
    Memory memory = source_(gpu_, size);
    if (!memory) continue;
    const auto larger = std::find_if(slabs_.begin(), slabs_.end(), [&](const Slab& slab) { return slab.size > size; });
    held_ += size;
    return &*slabs_.insert(larger, Slab{std::move(memory), size, {}});
  }
  return nullptr;
}

void MemoryPool::give_back(Slab& slab, ArenaLayout::Block block) {
  const std::lock_guard lock(mutex_);
  slab.layout.give_back(block);
  if (slab.layout.is_unused() && held_ > kMaxUnusedBytes) {
    free_unused_slabs(std::max(kMaxUnusedBytes, 4 * slabs_.back().size));
  }
}

void MemoryPool::free_unused_slabs(std::size_t bytes_to_keep) {
  std::size_t unused = 0;
  for (const Slab& slab : slabs_) unused += slab.layout.is_unused() ? slab.size : 0;
  slabs_.remove_if([&](const Slab& slab) {
    if (unused <= bytes_to_keep || !slab.layout.is_unused()) return false;
    unused -= slab.size;
    held_ -= slab.size;
    return true;
  });
}

MemoryPool& device_pool(const Gpu& gpu) { return per_gpu<DevicePool>(gpu); }

}  // namespace steppe::cuda
