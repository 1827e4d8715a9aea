#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "steppe/tensor.h"

namespace steppe {

struct GpuInfo {
  int index = 0;
  std::string name;
  int compute_capability = 0;  ///< 90 for sm_90.
  int multiprocessors = 0;
  std::uint64_t memory_bytes = 0;
  std::string problem;  ///< Why Steppe cannot use this GPU; empty when it can.
};

struct SystemInfo {
  std::vector<GpuInfo> gpus;
  std::string driver_version;  ///< The CUDA version that the driver serves, such as "13.0"; empty without a driver.
  std::string nvrtc_version;   ///< Empty without NVRTC.
  std::string nvrtc_path;
  std::string problem;  ///< Why no GPU is usable; empty when one is.
};

/// Steppe's version, such as "0.1.0".
STEPPE_API std::string version();

/// What this machine offers. Looks once, and never throws.
STEPPE_API const SystemInfo& system_info();

/// Without it, as on Turing, the precisions tf32 and bf16 run as fp32 does, and leave the tensor cores idle.
STEPPE_API bool has_tf32(const GpuInfo& gpu);

/// The GPU that a session takes when it is given no device.
STEPPE_API std::optional<int> first_usable_gpu();

/// An uninitialised tensor on `device`.
STEPPE_API Tensor allocate(DType dtype, std::vector<std::int64_t> shape, Device device);

/// Copies between two tensors of one type and shape, on any devices, and waits for the copy.
STEPPE_API void copy(const Tensor& from, const Tensor& to);

/// A new copy of `tensor` on `device`.
STEPPE_API Tensor copy_to(const Tensor& tensor, Device device);

}  // namespace steppe
