#include "cuda/precompiler.h"

#include "base/fail.h"
#include "cuda/kernel_cache.h"

namespace steppe::cuda {

void Precompiler::add(Plan& plan) {
  auto& of_chip = sources_[plan.target.compute_capability];
  for (const auto& routine : make_routines(plan)) {
    for (const KernelSource& source : routine->sources) of_chip.emplace(source.text, source);
  }
}

CompileSummary Precompiler::fill(const std::filesystem::path& folder) const {
  CompileSummary summary;
  for (const auto& [compute_capability, of_chip] : sources_) {
    std::vector<const KernelSource*> sources;
    for (const auto& [text, source] : of_chip) sources.push_back(&source);
    KernelCache cache(compute_capability, folder);
    cache.fill(sources);
    summary.targets.push_back(fmt::format("sm_{}", compute_capability));
    summary.cache_dir = cache.folder();
    summary.kernels_compiled += cache.compiled();
    summary.kernels_from_cache += std::ssize(sources) - cache.compiled();
  }
  return summary;
}

}  // namespace steppe::cuda
