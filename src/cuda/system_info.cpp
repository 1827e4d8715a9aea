// What GPUs the machine has, and the targets that describe them to the planner.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/suggest.h"
#include "base/switches.h"
#include "cuda/backend.h"
#include "cuda/compiler.h"
#include "cuda/gpu.h"

namespace steppe::cuda {
namespace {

constexpr int kOldestChip = 75;

struct Chip {
  int compute_capability;
  int multiprocessors;
  int shared_kibibytes;
};

/// A T4, A100, RTX 3090, Orin, RTX 4090, H100, B200 and RTX 5090.
constexpr std::array<Chip, 8> kTypicalChips{{{75, 40, 64},
                                             {80, 108, 163},
                                             {86, 82, 99},
                                             {87, 16, 163},
                                             {89, 128, 99},
                                             {90, 132, 227},
                                             {100, 148, 227},
                                             {120, 170, 99}}};

Target make_target(int compute_capability, int multiprocessors, int shared_bytes, Precision precision) {
  Target target;
  target.compute_capability = compute_capability;
  target.precision = precision;
  target.multiprocessors = multiprocessors;
  target.shared_bytes_per_block = shared_bytes;
  target.has_hopper_kernels = compute_capability == 90 && !switches::kNoHopperKernels.is_on();
  target.has_conditional_nodes = !switches::kNoConditionalNodes.is_on();
  target.wide_indices = switches::kWideIndices.is_on();
  return target;
}

void require_support(const GpuInfo& gpu) {
  if (gpu.compute_capability < kOldestChip) {
    fail(ErrorKind::kDevice, "its chip is sm_{}, but Steppe needs sm_{} (Turing) or later", gpu.compute_capability,
         kOldestChip);
  }
  if (attribute_of(gpu.index, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE) == CU_COMPUTEMODE_PROHIBITED) {
    fail(ErrorKind::kDevice, "its compute mode is set to prohibited");
  }
  if (attribute_of(gpu.index, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) == 0) {
    fail(ErrorKind::kDevice, "its driver does not offer virtual memory management, which Steppe needs");
  }
  const int nvrtc = nvrtc_info().version;
  if (gpu.compute_capability >= 100 && nvrtc < 12080) {
    fail(ErrorKind::kDevice, "its chip, sm_{}, needs NVRTC 12.8 or later, but {} was found", gpu.compute_capability,
         version_text(nvrtc));
  }
}

GpuInfo examine_gpu(int index) {
  GpuInfo gpu;
  gpu.index = index;
  try {
    CUdevice device = 0;
    std::array<char, 256> name{};
    std::size_t memory_bytes = 0;
    check(driver().cuDeviceGet(&device, index), "answer");
    check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "give its name");
    check(driver().cuDeviceTotalMem(&memory_bytes, device), "give its size");
    gpu.name = name.data();
    gpu.memory_bytes = memory_bytes;
    gpu.compute_capability = 10 * attribute_of(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                             attribute_of(index, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    gpu.multiprocessors = attribute_of(index, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    require_support(gpu);
  } catch (const Error& error) {
    gpu.problem = error.what();
  }
  return gpu;
}

std::string describe_problem(const GpuInfo& gpu) {
  return fmt::format("cuda:{} ({}) is not usable: {}", gpu.index, gpu.name, gpu.problem);
}

SystemInfo examine_system() {
  // Opening NVRTC and starting the driver each take tens of milliseconds.
  auto opening = std::async(std::launch::async | std::launch::deferred, nvrtc_info);
  SystemInfo info;
  try {
    info.driver_version = version_text(driver_version());
    int count = 0;
    check(driver().cuDeviceGetCount(&count), "answer");
    for (int index = 0; index < count; ++index) info.gpus.push_back(examine_gpu(index));
    if (std::none_of(info.gpus.begin(), info.gpus.end(), [](const GpuInfo& gpu) { return gpu.problem.empty(); })) {
      info.problem = count == 0 ? "the NVIDIA driver sees no GPU" : describe_problem(info.gpus.front());
    }
  } catch (const Error& error) {
    info.problem = error.what();
  }
  try {
    const NvrtcInfo& nvrtc = opening.get();
    info.nvrtc_version = version_text(nvrtc.version);
    info.nvrtc_path = nvrtc.path;
  } catch (const Error& error) {
    if (info.problem.empty()) info.problem = error.what();
  }
  return info;
}

}  // namespace

const SystemInfo& system_info() {
  static const auto* const info = new SystemInfo(examine_system());
  return *info;
}

void require_usable(int device) {
  require_not_forked();
  const SystemInfo& info = system_info();
  const auto count = static_cast<int>(info.gpus.size());
  if (count == 0) fail(ErrorKind::kDevice, "cuda:{} is not usable: {}", device, info.problem);
  if (device < 0 || device >= count) {
    fail(ErrorKind::kDevice, "there is no cuda:{}: this machine has {} GPU{}, numbered from 0", device, count,
         count == 1 ? "" : "s");
  }
  if (!info.gpus[device].problem.empty()) throw Error(ErrorKind::kDevice, describe_problem(info.gpus[device]));
}

Target target_of_device(int device, Precision precision) {
  require_usable(device);
  const GpuInfo& gpu = system_info().gpus[device];
  Target target = make_target(gpu.compute_capability, gpu.multiprocessors,
                              attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN), precision);
  // The else side came with CUDA 12.8.
  target.has_conditional_nodes = target.has_conditional_nodes && driver_version() >= 12080;
  return target;
}

Target target_of_chip(std::string_view chip, Precision precision) {
  std::vector<std::string> known;
  for (const Chip& typical : kTypicalChips) {
    known.push_back(fmt::format("sm_{}", typical.compute_capability));
    if (chip != known.back() && (chip != "sm_90a" || typical.compute_capability != 90)) continue;
    return make_target(typical.compute_capability, typical.multiprocessors, typical.shared_kibibytes << 10, precision);
  }
  fail(ErrorKind::kInvalidArgument, "the target {} is not one of the chips {}{}", quote(chip), fmt::join(known, ", "),
       did_you_mean(chip, known));
}

}  // namespace steppe::cuda
