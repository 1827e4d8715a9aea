// Finding and opening NVIDIA's run-time compiler.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <string>
#include <vector>

namespace steppe::cuda {

/// An NVRTC that stays open until the process ends.
struct Nvrtc {
  int version = 0;  ///< 12040 for 12.4.
  std::filesystem::path path;
  /// The compute capabilities that it compiles for.
  std::vector<int> chips;

  decltype(&nvrtcGetErrorString) error_string = nullptr;
  decltype(&nvrtcCreateProgram) create = nullptr;
  decltype(&nvrtcCompileProgram) compile = nullptr;
  decltype(&nvrtcGetProgramLogSize) log_size = nullptr;
  decltype(&nvrtcGetProgramLog) log = nullptr;
  decltype(&nvrtcGetCUBINSize) cubin_size = nullptr;
  decltype(&nvrtcGetCUBIN) cubin = nullptr;
  decltype(&nvrtcDestroyProgram) destroy = nullptr;
  /// Null in older versions.
  nvrtcResult (*set_flow_callback)(nvrtcProgram, int (*)(void*, void*), void*) = nullptr;

  /// Its version and its file.
  std::string description() const;
};

/// For `nvrtc_for`, where no chip is in question.
constexpr int kAnyChip = 0;

/// The first NVRTC in the order of search that suits the driver and compiles Steppe's kernels for the chip. If there is
/// none, it fails, saying what it found and what to install.
const Nvrtc& nvrtc_for(int compute_capability);

/// The chips that any NVRTC of this machine compiles for, in ascending order.
std::vector<int> chips_known_to_nvrtc();

}  // namespace steppe::cuda
