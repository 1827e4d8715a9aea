#pragma once

#include <vector>

#include "plan/arena_layout.h"
#include "plan/walk.h"

namespace steppe {

/// Gives the buffers of one run their memory, and takes it back.
class BufferKeeper {
 public:
  BufferKeeper(const Plan& plan, Frame& frame, Machine& machine)
      : plan_(plan), frame_(frame), machine_(machine), held_(plan.buffers.size()) {}

  /// Does nothing if the buffer has memory. Returns false if the buffer is too large for the plan's indices.
  [[nodiscard]] bool allocate(int buffer);
  /// Launches that run beside the last one may still use the memory, so it is free only after `collect`.
  void release(int buffer);
  void collect();
  /// `to` gives up its memory and takes that of `from`.
  void move(int from, int to);
  /// The buffer's bytes on the host, read once for as long as it keeps its memory.
  const std::vector<std::byte>& mirror(int buffer);

 private:
  struct Held {
    bool has_memory = false;
    std::int64_t bytes = 0;
    ArenaLayout::Block block;
    std::vector<std::byte> mirror;
  };

  std::int64_t bytes_needed(const Buffer& buffer);
  void take(int buffer, std::int64_t bytes);
  void extend(int buffer);

  const Plan& plan_;
  Frame& frame_;
  Machine& machine_;
  ArenaLayout layout_;
  std::vector<Held> held_;
  std::vector<ArenaLayout::Block> released_;
};

/// Whether the plan's indices reach every element of a tensor of this size.
bool is_indexable(const Plan& plan, std::int64_t bytes, DType dtype);

}  // namespace steppe
