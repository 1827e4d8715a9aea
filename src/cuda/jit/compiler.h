// One compilation by NVRTC.
#pragma once

#include <string>
#include <vector>

#include "cuda/jit/nvrtc_library.h"

namespace steppe::cuda {

/// A file that sources include by its bare name. Both strings last as long as the process.
struct Header {
  const char* name;
  const char* text;
};

struct Compilation {
  std::string cubin;  ///< Empty if it failed.
  std::string log;
};

/// Safe to call from several threads at once. An interrupt ends the call at once, and NVRTC soon after.
Compilation run_nvrtc(const Nvrtc& nvrtc, const std::string& text, const std::vector<Header>& headers,
                      const std::vector<std::string>& options);

}  // namespace steppe::cuda
