#pragma once

#include <cstddef>
#include <vector>

#include "cuda/driver/memory.h"
#include "plan/plan.h"

namespace steppe::cuda {

/// The GPU memory that a plan's setup steps fill. Buffers whose size is known beforehand share one allocation.
class Weights {
 public:
  Weights(const Gpu& gpu, const Plan& plan, Budget& budget);

  void* allocate(std::size_t bytes);
  std::size_t bytes() const { return bytes_; }

 private:
  const Gpu& gpu_;
  Budget::Share share_;
  std::vector<Memory> slabs_;
  std::byte* next_ = nullptr;
  std::size_t room_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace steppe::cuda
