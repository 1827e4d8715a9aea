// The emulated NVRTC only wraps a program's text. The host compiler builds a kernel when it is first launched, so the
// variants that a test never reaches cost nothing.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "device/runtime.h"

namespace steppe::host_gpu {

struct Program {
  /// 90 for sm_90 or sm_90a.
  int capability = 0;
  bool is_chip_specific = false;
  std::string source;
  std::vector<std::string> definitions;
  /// Names and texts.
  std::vector<std::pair<std::string, std::string>> headers;
};

/// The "cubin" of a program.
std::string pack(const Program& program);
Program unpack(const void* image);

/// One kernel's source and name.
struct KernelText {
  std::string source;
  std::string name;
};

/// The kernel as it was before Steppe put it in a batch, so that it is built alone, and once for all batches. Refuses a
/// name that the program lacks.
KernelText find_kernel(const Program& program, const std::string& name);

/// Builds the kernel, or finds it in the build folder's cache. It stays loaded.
const Entry& load_kernel(const Program& program, const KernelText& kernel);

}  // namespace steppe::host_gpu
