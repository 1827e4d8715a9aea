#include "plan/index_range.h"

#include <algorithm>

#include "ir/stored_order.h"

namespace steppe {

std::vector<Expr> doubtful_index_ranges(const Plan& plan, const Kernel& kernel) {
  std::vector<Expr> ranges;
  if (plan.target.wide_indices || kernel.copies || kernel.head->is<prim::If>()) return ranges;
  const auto add = [&](const Expr& length) {
    if (length.range().high > kMaxNarrowElements && std::ranges::count(ranges, length) == 0) ranges.push_back(length);
  };
  add(product(kernel.domain()));
  for (const Value member : kernel.members) {
    std::ranges::for_each(member.shape(), add);
    if (const auto* reduce = member->as<prim::Reduce>())
      add(product(permuted(member->inputs[0].shape(), reduce->axes)));
    if (!member->is<prim::Reshape>()) continue;
    for (const AxisGroup& group : group_axes(member.shape(), member->inputs[0].shape()))
      add(product(permuted(member.shape(), group.from)));
  }
  return ranges;
}

bool fit_narrow_indices(const std::vector<Slot>& ranges, ShapeValues& values) {
  // Only a bound that is too long is worth a wait for the counts under it.
  return std::ranges::all_of(ranges, [&](Slot range) {
    return values.most(range) <= kMaxNarrowElements || values[range] <= kMaxNarrowElements;
  });
}

}  // namespace steppe
