// The kernel that tells a CUDA graph's conditional node which branch to take.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

class BranchRoutine final : public SpecialRoutine {
 public:
  BranchRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, {kernel.head->as<prim::If>()->condition}, 1, 0) {
    kind = "branch";
    detail = "conditional node";
    add_kernel("prelude.cuh",
               "begin_kernel(args.control);\n  set_condition(args.control.condition, measure<Extents, "
               "1>(args).values[0] != 0);\n  end_kernel(args.control)");
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& /*bounds*/, int /*phase*/) const override { return 1; }
};

}  // namespace

const KernelFamily& branch_family() {
  static const FamilyOf<BranchRoutine> kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
