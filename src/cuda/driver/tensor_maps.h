// Tensor maps, which tell TMA how to load a box of a tensor. Axes go from the innermost.
#pragma once

#include <cuda.h>

#include <array>
#include <cstddef>
#include <span>

namespace steppe::cuda {

/// As device code declares it, whatever alignment this version of cuda.h asks for.
struct alignas(64) TensorMapBytes {
  std::array<std::byte, sizeof(CUtensorMap)> bytes;
};

struct MappedTensor {
  void* address;
  CUtensorMapDataType type;
  int element_bytes;
  std::span<const cuuint64_t> extents;
  /// Of every axis but the first.
  std::span<const cuuint64_t> stride_bytes;
  /// The distance between the elements that are loaded.
  std::span<const cuuint32_t> steps;
  /// 32, 64 or 128, which a box's row must fill.
  int swizzle_bytes;
};

// What lies outside the tensor loads as zeros.

TensorMapBytes encode_tiled(const MappedTensor& tensor, std::span<const cuuint32_t> box);
/// The corners are the offsets of the first and the last window from the ends of each spatial axis.
TensorMapBytes encode_im2col(const MappedTensor& tensor, std::span<const int> lower, std::span<const int> upper,
                             int pixels);

}  // namespace steppe::cuda
