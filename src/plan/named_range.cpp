#include "plan/named_range.h"

#include <nvtx3/nvToolsExt.h>

#include "base/system.h"

namespace steppe {

// Tools attach by naming their library in this variable, which NVTX reads once.
bool NamedRange::has_tool() {
  static const bool is_set = !environment("NVTX_INJECTION64_PATH").empty();
  return is_set;
}

NamedRange::NamedRange(const Plan& plan, const Kernel& kernel) {
  if (!has_tool()) return;
  std::string name;
  for (const int source : kernel.sources) name += (name.empty() ? "" : ", ") + describe(plan.graph->sources[source]);
  nvtxRangePushA(name.empty() ? "a copy" : name.c_str());
}

NamedRange::~NamedRange() {
  if (has_tool()) nvtxRangePop();
}

}  // namespace steppe
