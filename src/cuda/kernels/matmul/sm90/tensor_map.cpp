#include "cuda/kernels/matmul/sm90/tensor_map.h"

#include "cuda/driver/driver.h"

namespace steppe::cuda::sm90 {

CUtensorMap encode_tensor_map(const Input& input, CUtensorMapDataType type, const ProblemShape& shape,
                              const Sm90Tile& tile, const Schedule& schedule) {
  const auto swizzle = shape.tile_k_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                       : shape.tile_k_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_32B;
  const auto channels = static_cast<cuuint32_t>(shape.tile_k_bytes / shape.element_bytes);
  const std::array<cuuint32_t, 4> steps{1, static_cast<cuuint32_t>(shape.strides[1]),
                                        static_cast<cuuint32_t>(schedule.has_halo ? 1 : shape.strides[0]), 1};
  CUtensorMap map;
  if (schedule.has_halo) {
    const std::array<cuuint32_t, 4> box{channels, static_cast<cuuint32_t>(schedule.box.loaded[1]),
                                        static_cast<cuuint32_t>(schedule.box.loaded[0]), 1};
    check(driver().cuTensorMapEncodeTiled(&map, type, 4, input.address, input.extents.data(), input.stride_bytes.data(),
                                          box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a convolution's input");
  } else {
    const std::array lower{static_cast<int>(-input.before[1]), static_cast<int>(-input.before[0])};
    const std::array upper{static_cast<int>(input.after[1] - shape.span(1)),
                           static_cast<int>(input.after[0] - shape.span(0))};
    check(driver().cuTensorMapEncodeIm2col(&map, type, 4, input.address, input.extents.data(),
                                           input.stride_bytes.data(), lower.data(), upper.data(), channels,
                                           tile.tile_m(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe a convolution's input");
  }
  // Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB.
  cuuint64_t reach = input.extents[0] * shape.element_bytes;
  for (std::size_t axis = 0; axis < 3; ++axis) reach += (input.extents.at(axis + 1) - 1) * input.stride_bytes.at(axis);
  static const bool is_affected = driver_version() <= 13010;
  if (reach < 128 * 1024 && is_affected) map.opaque[1] &= ~(std::uint64_t{1} << 21);
  return map;
}

}  // namespace steppe::cuda::sm90
