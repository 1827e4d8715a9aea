#include "cuda/peaks.h"

#include "cuda/card.h"
#include "cuda/driver/gpu.h"

namespace steppe::cuda {

double Peaks::flops(DType dtype, Precision precision) const {
  if (chip == nullptr) return 0;
  const OperandTraits& operand = operand_for(dtype, precision, chip->compute_capability);
  return clocks * (operand.uses_tensor_cores() ? chip->tensor_flops * operand.tensor_rate : chip->fma_flops);
}

double Peaks::flops(ByteProduct kind) const {
  return chip == nullptr ? 0 : clocks * chip->tensor_flops * operand_for(kind).tensor_rate_on(*chip);
}

Peaks peaks_of(int device) {
  const Gpu& gpu = open_gpu(device);
  const auto attribute = [&](CUdevice_attribute which) {
    int value = 0;
    return driver().cuDeviceGetAttribute(&value, which, gpu.device) == CUDA_SUCCESS ? static_cast<double>(value) : 0;
  };
  Peaks peaks;
  // Clocks are in kHz, and memory moves a bus's width on both edges.
  peaks.memory_bytes = 2e3 * attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE) *
                       attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH) / 8;
  const Card card = card_of_device(device);
  if (card.chip->compute_capability != card.compute_capability) return peaks;
  peaks.chip = card.chip;
  peaks.clocks = 1e3 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * card.multiprocessors;
  // A GPU that shares the system's memory may report no clock for it.
  if (peaks.memory_bytes == 0) peaks.memory_bytes = 1e9 * card.chip->memory_gigabytes_per_second;
  return peaks;
}

}  // namespace steppe::cuda
