#include "session/auto_precision.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/warn.h"

namespace steppe {
namespace {

/// Each costs a plan. A model in which so many overflow is not one for float16.
constexpr std::size_t kMostWidenedNodes = 8;

}  // namespace

void Widening::apply_to(Target& target) const {
  if (is_whole_model) {
    target.precision = Precision::kTf32;
    return;
  }
  for (const Source& node : nodes) target.overflowed.push_back(node.name);
}

Widening AutoPrecision::current() const {
  if (!is_on_) return {};
  const std::lock_guard lock(mutex_);
  return widening_;
}

void AutoPrecision::widen(const Widening& tried, const HalfOverflow& overflow) {
  const std::lock_guard lock(mutex_);
  // Another thread has widened since, perhaps enough.
  if (widening_.step != tried.step) return;
  ++widening_.step;
  const bool is_new = overflow.node && std::ranges::count(tried.nodes, overflow.node->name, &Source::name) == 0;
  if (is_new && tried.nodes.size() < kMostWidenedNodes) {
    widening_.nodes.push_back(*overflow.node);
  } else {
    widening_.is_whole_model = true;
  }
}

void AutoPrecision::tell_once() {
  const std::lock_guard lock(mutex_);
  if (std::exchange(has_told_, true)) return;
  std::vector<std::string> nodes;
  for (const Source& node : widening_.nodes) nodes.push_back(describe(node));
  const std::string place = nodes.empty() ? "" : fmt::format(" at {}", fmt::join(nodes, ", "));
  warn(fmt::format("a value overflowed float16{}. This session now {}.", place,
                   widening_.is_whole_model ? "runs the whole model as in tf32"
                                            : "stores float32 there, as it will at any other node that overflows"));
}

}  // namespace steppe
