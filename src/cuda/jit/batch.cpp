#include "cuda/jit/batch.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <map>
#include <string_view>
#include <utility>

#include "base/fail.h"

namespace steppe::cuda {
namespace {

/// The line that includes the kernel's header.
std::string_view first_line(const KernelSource& source) {
  return std::string_view(source.text).substr(0, source.text.find('\n'));
}

}  // namespace

std::vector<std::vector<std::size_t>> divide_into_batches(std::span<const KernelSource* const> sources, int cores,
                                                          int most_ms) {
  // With several batches for each core, a wrong estimate leaves no core idle for long.
  constexpr int kBatchesPerCore = 3;
  std::int64_t total_ms = 0;
  std::map<std::pair<std::string_view, std::string_view>, std::vector<std::size_t>> kinds;
  for (std::size_t i = 0; i < sources.size(); ++i) {
    total_ms += sources[i]->compile_ms;
    kinds[{first_line(*sources[i]), sources[i]->entry}].push_back(i);
  }
  const std::int64_t room_ms = std::min<std::int64_t>(most_ms, total_ms / kBatchesPerCore / cores);

  struct Batch {
    std::int64_t ms = 0;
    std::vector<std::size_t> members;
  };
  std::vector<Batch> batches;
  for (auto& [kind, members] : kinds) {
    std::ranges::stable_sort(members, std::greater(), [&](std::size_t i) { return sources[i]->compile_ms; });
    const std::ptrdiff_t first_of_kind = std::ssize(batches);
    for (const std::size_t i : members) {
      const int ms = sources[i]->compile_ms;
      auto batch = std::find_if(batches.begin() + first_of_kind, batches.end(),
                                [&](const Batch& open) { return open.ms + ms <= room_ms; });
      if (batch == batches.end()) batch = batches.emplace(batch);
      batch->ms += ms;
      batch->members.push_back(i);
    }
  }
  std::ranges::stable_sort(batches, std::greater(), &Batch::ms);
  std::vector<std::vector<std::size_t>> result;
  result.reserve(batches.size());
  for (Batch& batch : batches) result.push_back(std::move(batch.members));
  return result;
}

// Each source keeps its text, in a namespace of its own. Its #include does nothing there, as the header came before.
BatchSource join_sources(std::span<const KernelSource* const> members) {
  BatchSource batch{.text = fmt::format("{}\n", first_line(*members.front()))};
  for (const KernelSource* member : members) {
    const std::string suffix = fmt::format("_{}", batch.entries.size());
    const std::string declarator = fmt::format(" void {}(const __grid_constant__", member->entry);
    std::string text = member->text;
    const std::size_t at = text.rfind(declarator);
    expect(at != std::string::npos, "a kernel's source defines its entry");
    text.insert(at + declarator.find('('), suffix);
    batch.entries.push_back(member->entry + suffix);
    batch.text +=
        fmt::format("\nnamespace steppe::of_{0} {{\n{1}}}  // namespace steppe::of_{0}\n", batch.entries.back(), text);
  }
  return batch;
}

}  // namespace steppe::cuda
