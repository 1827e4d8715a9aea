#include "plan/special.h"

#include "ir/builder.h"

namespace steppe {

// Many classes fill the chip without a table, and few suppressions look at more than eight times the boxes they keep.
Expr tabled_boxes(Value suppress) {
  const Value order = suppress->inputs[0];
  const Dim classes = order.dim(0) * order.dim(1);
  const Expr most = select(less_equal(classes, 1), 8192, select(less_equal(classes, 16), 2048, 0));
  return min(round_up(min(order.dim(2), suppress->as<prim::Suppress>()->limit * 8), 1024), most);
}

int phases_of(Value special) {
  if (!special->is<prim::Sort>()) return special->is<prim::Suppress>() ? 3 : special->is<prim::Compact>() ? 2 : 1;
  int phases = 1;
  const std::int64_t longest = std::min(special->inputs[0].dim(-1).range().high, Builder::kMaxExtent);
  for (std::int64_t run = kSortRun; run < longest; run *= kSortFanIn) ++phases;
  return phases;
}

Expr scratch_bytes(Value special) {
  const Value x = special->inputs[0];
  if (special->is<prim::Compact>()) return kMaxCompactBlocks * sizeof(std::int64_t);
  // For each class, its count, and the place and corners of each box that it keeps, and its table.
  if (const auto* suppress = special->as<prim::Suppress>()) {
    return x.dim(0) * x.dim(1) *
           (suppress->limit * 20 + 4 + tabled_boxes(special) * ceil_div(tabled_boxes(special), 8));
  }
  if (!special->is<prim::Sort>()) return 0;
  // Two copies of every key with its place, and of a length for each run. Runs are over half full on average.
  const Expr bytes = x.size() * (size_of(x.dtype()) == 8 ? 32 : 16) + ceil_div(x.size(), kSortRun / 2) * 8;
  return select(less(kSortRun, x.dim(-1)), bytes, 0);
}

}  // namespace steppe
