// RoiAlign, by roi_align.cuh.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

constexpr int kRoiBlock = 256;
constexpr int kChannelsPerThread = 8;

class RoiAlignRoutine final : public SpecialRoutine {
 public:
  RoiAlignRoutine(const Plan& plan, const Kernel& kernel)
      : RoiAlignRoutine(plan, kernel, kernel.head->inputs[prim::RoiAlign::kFeatures]) {}

  RoiAlignRoutine(const Plan& plan, const Kernel& kernel, Value x)
      : SpecialRoutine(plan, kernel, {kernel.head.dim(0), ceil_div(x.dim(3), kChannelsPerThread), x.dim(1), x.dim(2)},
                       kRoiBlock, 0),
        bins_((kernel.head.dim(1) * kernel.head.dim(2)).offset()) {
    using enum prim::RoiAlign::Operand;
    const prim::RoiAlign& align = *kernel.head->as<prim::RoiAlign>();
    kind = "roi_align";
    detail = align.takes_max ? "max" : "average";
    add_input("Features", kFeatures, Stack::of(x.shape(), 2), kChannelsPerThread);
    add_input("Boxes", kBoxes, rows_of(kernel.head->inputs[kBoxes].shape()), 4);
    add_rows("Images", kImages);
    add_result(kChannelsPerThread);
    add_kernel(
        "roi_align.cuh",
        fmt::format("align_regions<{}, {}, {}, {}, {}, Arguments, Extents, Features, Boxes, Images, Epilogue>(args)",
                    kChannelsPerThread, kernel.head.dim(1), kernel.head.dim(2), align.samples, align.takes_max));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return capped(divide_up(bounds[0] * bins_ * bounds[1], kRoiBlock), 8);
  }

  std::int64_t bins_;
};

}  // namespace

const KernelFamily& roi_align_family() {
  static const FamilyOf<RoiAlignRoutine> kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
