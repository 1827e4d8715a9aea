// Non-maximum suppression, by suppress.cuh.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/select/select_layout.cuh"
#include "ir/box_math.h"

namespace steppe::cuda {
namespace {

/// The candidates of each class whose overlaps go in a table, in whole chunks. Many classes fill the chip without one,
/// and few suppressions look at more than eight times the boxes that they keep.
Expr tabled_boxes(const Node& suppress) {
  const Value order = suppress.inputs[prim::Suppress::kOrder];
  const Dim classes = order.dim(0) * order.dim(1);
  const Expr most =
      select(less_equal(classes, 1), kMostTabledBoxes, select(less_equal(classes, 16), kMostTabledBoxes / 4, 0));
  return min(round_up(min(order.dim(2), suppress.as<prim::Suppress>()->limit * 8), kSelectionBlock), most);
}

class SuppressRoutine final : public SpecialRoutine {
 public:
  SuppressRoutine(const Plan& plan, const Kernel& kernel)
      : SuppressRoutine(plan, kernel, kernel.head->inputs[prim::Suppress::kOrder]) {}

  SuppressRoutine(const Plan& plan, const Kernel& kernel, Value order)
      : SpecialRoutine(plan, kernel,
                       {order.dim(0), order.dim(1), order.dim(2), kernel.head->as<prim::Suppress>()->limit,
                        tabled_boxes(*kernel.head)},
                       kSelectionBlock, sizeof(SuppressShared<math::Box>)) {
    using enum prim::Suppress::Operand;
    kind = "suppress";
    const std::int64_t most = kernel.head->as<prim::Suppress>()->limit.range().high;
    detail = most < order.dim(2).range().high ? fmt::format("stops at {} boxes", most) : "all boxes";
    add_rows("Order", kOrder);
    add_rows("Eligible", kEligible);
    add_input("Boxes", kBoxes, Stack::of(kernel.head->inputs[kBoxes].shape(), 1), 4);
    add_rows("Overlap", kOverlap);
    add_result();
    add_kernel("suppress.cuh", "Suppress<Arguments, Extents, Order, Eligible, Boxes, Overlap, Epilogue>(args).run()");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const override {
    const std::int64_t rows = bounds[0] * bounds[1];
    if (phase == 2 && rows <= 1) return 0;
    return phase == 0 ? capped(rows * bounds[4] / 16, 1) : std::max<std::int64_t>(capped(rows, 8), 1);
  }
};

class SuppressFamily final : public FamilyOf<SuppressRoutine> {
  int launches_of(const Node& /*suppress*/) const override { return 3; }

  Expr scratch_bytes(const Node& suppress) const override {
    const Value order = suppress.inputs[prim::Suppress::kOrder];
    const Expr tabled = tabled_boxes(suppress);
    const SuppressScratch<Expr> layout{order.dim(0) * order.dim(1), suppress.as<prim::Suppress>()->limit};
    return layout.end(ceil_div(tabled, 32), tabled);
  }
};

}  // namespace

const KernelFamily& suppress_family() {
  static const SuppressFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
