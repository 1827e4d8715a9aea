#pragma once

#include <algorithm>
#include <cstddef>
#include <list>

#include "base/system.h"

namespace steppe::cpu {

/// The memory of a run's intermediate tensors, with address space in proportion to their size.
///
/// Tensors cannot move during a run. So a run that outgrows its reservation goes on in a larger one, at the same
/// offsets, and the smaller stays mapped until `trim`.
class Arena {
 public:
  /// The address of the block from `offset` to `end`.
  std::byte* block(std::size_t offset, std::size_t end) {
    const auto found = std::ranges::find_if(mappings_, [&](const GrowingMemory& one) { return end <= one.capacity(); });
    return (found != mappings_.end() ? *found : mappings_.emplace_back(end)).grow_to(end) + offset;
  }

  /// Keeps only the largest mapping. No block may be in use.
  void trim() {
    while (mappings_.size() > 1) mappings_.pop_front();
  }

  std::size_t size() const { return mappings_.empty() ? 0 : mappings_.back().size(); }

 private:
  std::list<GrowingMemory> mappings_;  ///< The smallest first.
};

}  // namespace steppe::cpu
