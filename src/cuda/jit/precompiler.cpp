#include "cuda/jit/precompiler.h"

#include <algorithm>

#include "base/fail.h"
#include "cuda/card.h"
#include "cuda/jit/kernel_cache.h"
#include "cuda/jit/nvrtc_library.h"

namespace steppe::cuda {

void Precompiler::add(Plan& plan) {
  auto& of_chip = sources_[card_of(plan.target).compute_capability];
  bool suits_every_driver = true;
  for (const auto& routine : make_routines(plan)) {
    for (const KernelSource& source : routine->sources) of_chip.emplace(source.text, source);
    if (!routine->is_indirect && routine->argument_bytes > kSmallParameterBytes) suits_every_driver = false;
  }
  if (suits_every_driver) return;
  detach_card(plan.target).max_parameter_bytes = kSmallParameterBytes;
  add(plan);
}

CompileSummary Precompiler::fill(const std::filesystem::path& folder) const {
  CompileSummary summary;
  for (const auto& [compute_capability, of_chip] : sources_) {
    std::vector<const KernelSource*> sources;
    for (const auto& [text, source] : of_chip) sources.push_back(&source);
    KernelCache cache(compute_capability, folder);
    cache.fill(sources);
    summary.targets.push_back(fmt::format("sm_{}", compute_capability));
    const std::string compiler = nvrtc_for(compute_capability).description();
    if (std::ranges::count(summary.compilers, compiler) == 0) summary.compilers.push_back(compiler);
    summary.cache_dir = cache.folder();
    summary.kernels_compiled += cache.compiled();
    summary.kernels_from_cache += std::ssize(sources) - cache.compiled();
  }
  return summary;
}

}  // namespace steppe::cuda
