// RoiAlign, by roi_align.cuh.
#include <fmt/ranges.h>

#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

constexpr int kRoiBlock = 256;
constexpr int kChannelsPerThread = 8;
/// Left to itself, the compiler spills to make room for more.
constexpr int kBlocksPerSm = 4;
/// From this many on each multiprocessor, a large L1 repays the change of its size.
constexpr std::int64_t kManyThreads = 1 << 13;

/// The inputs that hold the levels of the pyramid.
std::vector<int> levels_of(Value align) {
  std::vector<int> inputs{prim::RoiAlign::kFeatures};
  for (int input = prim::RoiAlign::kImages + 1; input < align->inputs.size(); ++input) inputs.push_back(input);
  return inputs;
}

Shape extents_of(Value align) {
  Shape extents{align.dim(0), ceil_div(align.dim(3), kChannelsPerThread)};
  for (const int level : levels_of(align))
    extents.insert(extents.end(), {align->inputs[level].dim(1), align->inputs[level].dim(2)});
  return extents;
}

class RoiAlignRoutine final : public SpecialRoutine {
 public:
  RoiAlignRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, extents_of(kernel.head), kRoiBlock, 0),
        bins_((kernel.head.dim(1) * kernel.head.dim(2)).offset()) {
    using enum prim::RoiAlign::Operand;
    const prim::RoiAlign& align = *kernel.head->as<prim::RoiAlign>();
    kind = "roi_align";
    blocks_per_sm_ = kBlocksPerSm;
    detail = align.takes_max ? "max" : "average";
    std::vector<std::string> levels;
    for (const int input : levels_of(kernel.head)) {
      levels.push_back(fmt::format("Level{}", levels.size()));
      add_input(levels.back(), input, Stack::of(kernel.head->inputs[input].shape(), 2), kChannelsPerThread);
    }
    if (levels.size() > 1) detail += fmt::format(", {} levels", levels.size());
    add_input("Boxes", kBoxes, rows_of(kernel.head->inputs[kBoxes].shape()), 4);
    add_rows("Images", kImages);
    add_result(kChannelsPerThread);
    add_kernel("roi_align.cuh",
               fmt::format("align_regions<{}, {}, {}, {}, {}, Arguments, Extents, Boxes, Images, Epilogue, {}>(args)",
                           kChannelsPerThread, kernel.head.dim(1), kernel.head.dim(2), align.samples, align.takes_max,
                           fmt::join(levels, ", ")));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return capped(divide_up(bounds[0] * bins_ * bounds[1], kRoiBlock), 8);
  }

  // Neighbouring samples share pixels.
  void finish_launch(Frame& frame, const Control& control, const std::vector<std::int64_t>& bounds,
                     const SpecialProblem& problem, Launch& launch) const override {
    launch.prefers_l1 = bounds[0] * bins_ * bounds[1] >= kManyThreads * card_.multiprocessors;
    write_arguments(frame, control, launch, problem);
  }

  std::int64_t bins_;
};

}  // namespace

const KernelFamily& roi_align_family() {
  static const FamilyOf<RoiAlignRoutine> kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
