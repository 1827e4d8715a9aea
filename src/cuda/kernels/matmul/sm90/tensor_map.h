#pragma once

#include "cuda/driver/tensor_maps.h"
#include "cuda/kernels/matmul/sm90/schedule.h"

namespace steppe::cuda::sm90 {

/// A as a tensor map sees it: channels, width, height, batch. The padding is {height, width}.
struct Input {
  void* address = nullptr;
  std::array<cuuint64_t, 4> extents{};
  std::array<cuuint64_t, 3> stride_bytes{};
  std::array<std::int64_t, 2> before{};
  std::array<std::int64_t, 2> after{};
};

/// Tells TMA how to load a stage of A.
TensorMapBytes encode_tensor_map(const Input& input, CUtensorMapDataType type, const ProblemShape& shape,
                                 const Sm90Tile& tile, const Schedule& schedule);

}  // namespace steppe::cuda::sm90
