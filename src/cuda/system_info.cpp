// What GPUs the machine has, and the targets that describe them to the planner.
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/fail.h"
#include "base/suggest.h"
#include "base/switches.h"
#include "cuda/backend.h"
#include "cuda/card.h"
#include "cuda/driver/gpu.h"
#include "cuda/jit/nvrtc_library.h"

namespace steppe::cuda {
namespace {

constexpr int kOldestChip = kChips.front().compute_capability;

Target make_target(const Card& card, Precision precision) {
  return {.accelerator = std::make_shared<Card>(card),
          .precision = precision == Precision::kAuto ? Precision::kFp16 : precision,
          .branches_on_device = !switches::kNoConditionalNodes.is_on(),
          .wide_indices = switches::kWideIndices.is_on(),
          .widens_on_overflow = precision == Precision::kAuto};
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
  const Nvrtc& nvrtc = nvrtc_for(gpu.compute_capability);
  if (nvrtc.version / 1000 > driver_version() / 1000) {
    fail(ErrorKind::kDevice, "its driver, for CUDA {}, cannot load the code of NVRTC {}. Use NVRTC {}.",
         version_text(driver_version()), nvrtc.description(), driver_version() / 1000);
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
  auto opening = std::async(std::launch::async | std::launch::deferred, [] { return &nvrtc_for(kAnyChip); });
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
    const auto usable = std::ranges::find_if(info.gpus, [](const GpuInfo& gpu) { return gpu.problem.empty(); });
    const Nvrtc& nvrtc = usable != info.gpus.end() ? nvrtc_for(usable->compute_capability) : *opening.get();
    info.nvrtc_version = version_text(nvrtc.version);
    info.nvrtc_path = nvrtc.path.string();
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

Card card_of_device(int device) {
  require_usable(device);
  const GpuInfo& gpu = system_info().gpus[device];
  Card card(gpu.compute_capability,
            gpu.name.find("GeForce") == std::string::npos ? Segment::kDatacentre : Segment::kGeForce);
  card.multiprocessors = gpu.multiprocessors;
  card.shared_bytes_per_block = attribute_of(device, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (driver_version() < 12010) card.max_parameter_bytes = kSmallParameterBytes;
  return card;
}

Target target_of_device(int device, Precision precision) {
  Target target = make_target(card_of_device(device), precision);
  // The else side of a conditional node came with CUDA 12.8.
  target.branches_on_device = target.branches_on_device && driver_version() >= 12080;
  return target;
}

Target target_of_chip(std::string_view chip, Precision precision) {
  const auto name_of_chip = [](int compute_capability) { return fmt::format("sm_{}", compute_capability); };
  const auto target_for = [&](int compute_capability) { return make_target(Card(compute_capability), precision); };
  const std::string_view name = chip == "sm_90a" ? "sm_90" : chip;
  std::set<int> chips;
  for (const Chip& listed : kChips) {
    if (name == name_of_chip(listed.compute_capability)) return target_for(listed.compute_capability);
    chips.insert(listed.compute_capability);
  }
  for (const int other : chips_known_to_nvrtc()) {
    if (other < kOldestChip) continue;
    if (name == name_of_chip(other)) return target_for(other);
    chips.insert(other);
  }
  std::vector<std::string> known;
  for (const int compute_capability : chips) known.push_back(name_of_chip(compute_capability));
  fail(ErrorKind::kInvalidArgument, "the target {} is not one of the chips {}{}", quote(chip), fmt::join(known, ", "),
       did_you_mean(chip, known));
}

}  // namespace steppe::cuda
