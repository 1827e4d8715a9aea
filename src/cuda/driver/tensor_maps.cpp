#include "cuda/driver/tensor_maps.h"

#include <bit>

#include "cuda/driver/driver.h"

namespace steppe::cuda {
namespace {

CUtensorMapSwizzle swizzle_of(const MappedTensor& tensor) {
  return tensor.swizzle_bytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
         : tensor.swizzle_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                      : CU_TENSOR_MAP_SWIZZLE_32B;
}

/// Drivers up to 13.1 set a bit that is wrong for tensors under 128 KiB.
TensorMapBytes corrected(CUtensorMap& map, const MappedTensor& tensor) {
  cuuint64_t reach = tensor.extents[0] * tensor.element_bytes;
  for (std::size_t axis = 1; axis < tensor.extents.size(); ++axis)
    reach += (tensor.extents[axis] - 1) * tensor.stride_bytes[axis - 1];
  static const bool is_affected = driver_version() <= 13010;
  if (reach < 128 * 1024 && is_affected) map.opaque[1] &= ~(std::uint64_t{1} << 21);
  return std::bit_cast<TensorMapBytes>(map);
}

}  // namespace

TensorMapBytes encode_tiled(const MappedTensor& tensor, std::span<const cuuint32_t> box) {
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(&map, tensor.type, tensor.extents.size(), tensor.address, tensor.extents.data(),
                                        tensor.stride_bytes.data(), box.data(), tensor.steps.data(),
                                        CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(tensor),
                                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a kernel's input");
  return corrected(map, tensor);
}

TensorMapBytes encode_im2col(const MappedTensor& tensor, std::span<const int> lower, std::span<const int> upper,
                             int pixels) {
  CUtensorMap map;
  check(driver().cuTensorMapEncodeIm2col(&map, tensor.type, tensor.extents.size(), tensor.address,
                                         tensor.extents.data(), tensor.stride_bytes.data(), lower.data(), upper.data(),
                                         tensor.swizzle_bytes / tensor.element_bytes, pixels, tensor.steps.data(),
                                         CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(tensor),
                                         CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a convolution's input");
  return corrected(map, tensor);
}

}  // namespace steppe::cuda
