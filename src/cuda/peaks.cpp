#include "cuda/peaks.h"

#include <algorithm>
#include <array>

#include "cuda/backend.h"
#include "cuda/driver/gpu.h"

namespace steppe::cuda {
namespace {

/// Dense flops of one multiprocessor in one clock.
struct Rates {
  int compute_capability;
  double float32;
  double tf32;
  double float16;
};

constexpr std::array kRates{Rates{75, 128, 0, 1024},     Rates{80, 128, 1024, 2048}, Rates{86, 256, 512, 1024},
                            Rates{87, 256, 1024, 2048},  Rates{89, 256, 512, 1024},  Rates{90, 256, 2048, 4096},
                            Rates{100, 256, 4096, 8192}, Rates{120, 256, 512, 1024}};

}  // namespace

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
  const auto* rates = std::ranges::find(kRates, gpu.compute_capability, &Rates::compute_capability);
  if (rates == kRates.end()) return peaks;
  const double clocks =
      1e3 * attribute(CU_DEVICE_ATTRIBUTE_CLOCK_RATE) * attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  // A GeForce's tensor cores run at half their rate when they sum in float32.
  const double share = system_info().gpus.at(device).name.find("GeForce") == std::string::npos ? 1 : 0.5;
  peaks.float32_flops = clocks * rates->float32;
  peaks.tf32_flops = clocks * rates->tf32 * share;
  peaks.float16_flops = clocks * rates->float16 * share;
  return peaks;
}

}  // namespace steppe::cuda
