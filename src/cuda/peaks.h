#pragma once

#include "cuda/chips.h"
#include "ir/byte_products.h"
#include "steppe/session.h"

namespace steppe::cuda {

/// The most that a GPU can do in a second, at its highest clocks. What is not known is 0.
struct Peaks {
  const Chip* chip = nullptr;
  /// Summed over the multiprocessors.
  double clocks = 0;
  double memory_bytes = 0;

  /// For products of `dtype` in this precision.
  double flops(DType dtype, Precision precision) const;
  double flops(ByteProduct kind) const;
};

Peaks peaks_of(int device);

}  // namespace steppe::cuda
