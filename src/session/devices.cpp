#include <cstring>

#include "base/dtype.h"
#include "base/fail.h"
#include "cuda/backend.h"
#include "cuda/operands.h"
#include "steppe/device.h"

namespace steppe {

const SystemInfo& system_info() { return cuda::system_info(); }

Tensor allocate(DType dtype, std::vector<std::int64_t> shape, Device device) {
  if (!device.is_cuda()) return {dtype, std::move(shape)};
  cuda::require_usable(device.index);
  return cuda::allocate(dtype, std::move(shape), device.index);
}

void copy(const Tensor& from, const Tensor& to) {
  if (from.dtype() != to.dtype() || from.shape() != to.shape()) {
    fail(ErrorKind::kInvalidArgument, "cannot copy {} into {}: the types and shapes must be equal",
         describe(from.dtype(), from.shape()), describe(to.dtype(), to.shape()));
  }
  if (from.size() == 0) return;
  if (!from.device().is_cuda() && !to.device().is_cuda()) {
    std::memmove(to.data(), from.data(), from.bytes());
    return;
  }
  for (const Device device : {from.device(), to.device()}) {
    if (device.is_cuda()) cuda::require_usable(device.index);
  }
  cuda::copy(from, to);
}

Tensor copy_to(const Tensor& tensor, Device device) {
  Tensor result = allocate(tensor.dtype(), tensor.shape(), device);
  copy(tensor, result);
  return result;
}

bool has_tf32(const GpuInfo& gpu) {
  return cuda::operand_for(DType::kFloat32, Precision::kTf32, gpu.compute_capability).uses_tensor_cores();
}

std::optional<int> first_usable_gpu() {
  const SystemInfo& system = system_info();
  if (!system.problem.empty()) return std::nullopt;
  for (const GpuInfo& gpu : system.gpus) {
    if (gpu.problem.empty()) return gpu.index;
  }
  return std::nullopt;
}

}  // namespace steppe
