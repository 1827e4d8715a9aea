// The places of true elements, by compact.cuh.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/select/select_layout.cuh"

namespace steppe::cuda {
namespace {

/// What a block compacts in one step. Up to two steps, one block beats two launches.
constexpr std::int64_t kCompactStep = std::int64_t{kCompactedPerThread} * kSelectionBlock;

class CompactRoutine final : public SpecialRoutine {
 public:
  CompactRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, kernel.head->inputs[0].shape(), kSelectionBlock,
                       kScanTotals * sizeof(std::int64_t)) {
    kind = "compact";
    detail = "counts on the GPU";
    add_rows("Mask", 0);
    add_result();
    add_kernel("compact.cuh", "compact_mask<Arguments, Extents, Mask, Epilogue>(args)");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const override {
    if (bounds[0] <= 2 * kCompactStep) return phase;
    return std::min<std::int64_t>(divide_up(bounds[0], kCompactStep), kMaxCompactBlocks);
  }
};

class CompactFamily final : public FamilyOf<CompactRoutine> {
  int launches_of(const Node& /*compact*/) const override { return 2; }
  Expr scratch_bytes(const Node& /*compact*/) const override { return kMaxCompactBlocks * sizeof(std::int64_t); }
};

}  // namespace

const KernelFamily& compact_family() {
  static const CompactFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
