#pragma once

#include "plan/plan.h"

namespace steppe {

/// While it lives, an NVTX range names the kernel's ONNX nodes to Nsight. With no such tool attached it does nothing.
class NamedRange {
 public:
  NamedRange(const Plan& plan, const Kernel& kernel);
  NamedRange(const NamedRange&) = delete;
  NamedRange& operator=(const NamedRange&) = delete;
  ~NamedRange();

  static bool has_tool();
};

}  // namespace steppe
