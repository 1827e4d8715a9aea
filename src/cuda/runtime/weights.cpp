#include "cuda/runtime/weights.h"

#include <algorithm>
#include <utility>

#include "plan/arena_layout.h"

namespace steppe::cuda {

Weights::Weights(const Gpu& gpu, const Plan& plan, Budget& budget) : gpu_(gpu), share_(budget) {
  for (const Step& step : plan.setup) {
    for (const int index : step.allocates) {
      const Buffer& buffer = plan.buffers[index];
      if (buffer.home != Buffer::Home::kWeights || !buffer.size.is_constant()) continue;
      const std::size_t elements = std::min<std::size_t>(buffer.size.offset(), gpu.memory_bytes);
      room_ += ArenaLayout::padded(elements * size_of(buffer.dtype));
    }
  }
  share_.grow_to(room_, "weights");
  if (room_ > 0) next_ = slabs_.emplace_back(device_memory(gpu, room_, "weights")).get();
  bytes_ = room_;
}

void* Weights::allocate(std::size_t bytes) {
  const std::size_t size = ArenaLayout::padded(bytes);
  if (size > room_) {
    share_.grow_to(bytes_ + size, "weights");
    bytes_ += size;
    return slabs_.emplace_back(device_memory(gpu_, size, "weights")).get();
  }
  room_ -= size;
  return std::exchange(next_, next_ + size);
}

}  // namespace steppe::cuda
