// The family for `prim::Depthwise`, and the routine of depthwise.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/depthwise/pooled_stem.h"
#include "cuda/kernels/depthwise/schedule.h"
#include "cuda/kernels/depthwise/window_routine.h"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace depthwise {
namespace {

using Layout = DepthwiseLayout;
using enum prim::Depthwise::Operand;

std::string config_of(const WindowShape& window) {
  return fmt::format("WindowConfig<{}, {}, {}>", fmt::join(window.taps, ", "), fmt::join(window.strides, ", "),
                     fmt::join(window.dilations, ", "));
}

class DepthwiseRoutine final : public WindowRoutine {
 public:
  DepthwiseRoutine(const Plan& plan, const Kernel& kernel) : WindowRoutine(plan, kernel), sums_(kernel.scratch) {
    const Value head = kernel.head;
    const prim::Depthwise& primitive = *head->as<prim::Depthwise>();
    shape_.window = WindowShape::of(primitive.window);
    shape_.channels = channels_;
    slots_ = want(sums_ >= 0 ? prim::TileSums::slots(head.shape()) : 0);
    detail += sums_ >= 0 ? "tiles, with sums" : "tiles";

    std::string support = primitive.conv ? print_convolved_source(plan, kernel) : print_copied_source(plan, kernel);
    support += fmt::format("using Window = {};\n", config_of(shape_.window));
    const Value filters = head->inputs[kFilters];
    if (!primitive.takes_max)
      support +=
          print_input("Filters", plan, kernel, signature, filters, Stack::of(filters.shape(), 1), Layout::kLanes);
    support += print_results(plan, kernel, Layout::kLanes);
    if (sums_ >= 0) signature.buffers.push_back({sums_, DType::kFloat32, /*written=*/true});
    add_source({.header = "depthwise.cuh",
                .members = "DepthwiseProblem problem;",
                .support = support,
                .bounds = fmt::format("{}, 2", Layout::kMaxThreads),
                .body = fmt::format("  DepthwiseKernel<Window, Source, {}, {}U, {}, Epilogue, Arguments>::run(args);\n",
                                    primitive.takes_max ? "MaximumTaps" : "FilterTaps<Window, Filters>",
                                    std::bit_cast<unsigned>(primitive.padding), sums_ >= 0),
                .compile_ms = 700});
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    DepthwiseProblem p = problem_in(frame);
    ProblemShape shape = shape_;
    shape.batch = batch_in(frame);
    shape.slots = get(frame, slots_);
    shape.extents = std::to_array(p.extents);
    shape.inner_extents = std::to_array(p.inner_extents);
    if (shape.batch == 0 || p.extents[0] == 0 || p.extents[1] == 0) return false;
    const Schedule s = schedule_for(shape);
    const std::int64_t blocks = shape.batch * s.tile_blocks * s.chunk_blocks;
    check_tiles(std::max(blocks, s.tiles), frame);
    describe_schedule(shape, s, p);
    if (sums_ >= 0) p.sums = static_cast<float*>(frame.addresses[sums_]);
    launch.variant = 0;
    launch.grid = {static_cast<unsigned>(blocks), 1, 1};
    launch.block = {static_cast<unsigned>(s.threads), 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = s.shared_bytes;
    if (launch.wants_note) {
      launch.note =
          fmt::format("k{}/{} K{}: tile {}, {} chunks, {:.0f} clocks", fmt::join(shape.window.taps, "x"),
                      shape.window.strides[1], shape.x_channels, fmt::join(s.tile, "x"), s.chunks_per_block, s.clocks);
    }
    write_arguments(frame, control, launch, p);
    return true;
  }

 private:
  std::string print_copied_source(const Plan& plan, const Kernel& kernel) {
    shape_.element_bytes = stores_only_halves(plan, kernel) ? 2 : 4;
    return print_x(plan, kernel, kVectorBytes / shape_.element_bytes) + "using Source = CopiedInner<Input>;\n";
  }

  std::string print_convolved_source(const Plan& plan, const Kernel& kernel) {
    shape_.operand = operand_;
    shape_.conv = WindowShape::of(kernel.head->as<prim::Depthwise>()->conv.value());
    shape_.x_channels = x_channels_;
    std::string support = print_x(plan, kernel, shape_.x_lanes());
    support += print_inner(plan, kernel, Layout::kProductLanes);
    return support + fmt::format("using Source = ConvolvedInner<{}, {}, Input, Inner>;\n", operand_->device_name,
                                 config_of(shape_.conv));
  }

  /// Neighbouring layers often have one shape, so a thread remembers its last choice.
  Schedule schedule_for(const ProblemShape& shape) const {
    struct Choice {
      ProblemShape shape;
      const Chip* rates = nullptr;
      std::array<int, 3> card{};
      std::optional<Schedule> schedule;
    };
    thread_local Choice last;
    const std::array card{card_.compute_capability, card_.multiprocessors, card_.shared_bytes_per_block};
    if (is_forced_ || last.shape != shape || last.rates != card_.rates || last.card != card)
      last = {shape, is_forced_ ? nullptr : card_.rates, card, choose_schedule(shape, card_, forced_tile())};
    if (!last.schedule) fail(ErrorKind::kInternal, "internal error: no tile fits a depthwise convolution.");
    return *last.schedule;
  }

  static void describe_schedule(const ProblemShape& shape, const Schedule& s, DepthwiseProblem& p) {
    p.slots = static_cast<int>(shape.slots);
    std::ranges::copy(s.tile, p.tile);
    std::ranges::copy(s.inner_tile, p.inner_tile);
    p.tiles = static_cast<int>(s.tiles);
    p.tiles_across = divisor_for(s.tiles_across);
    p.groups = s.groups();
    p.groups_across = divisor_for(s.groups_across());
    p.tile_blocks = divisor_for(s.tile_blocks);
    p.chunk_blocks = divisor_for(s.chunk_blocks);
    p.chunks_per_block = s.chunks_per_block;
    if (shape.operand == nullptr) return;
    p.steps = shape.steps();
    p.vectors = divisor_for(shape.vectors());
    p.patch_pixel_bytes = shape.patch_pixel_bytes();
    p.weights_offset = s.weights_offset;
    p.patch_offset = s.patch_offset;
  }

  ProblemShape shape_;
  int sums_;
  Wanted slots_ = 0;
};

class Family final : public KernelFamily {
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    if (kernel.head->as<prim::Depthwise>()->pools_in_registers) return make_pooled_stem_routine(plan, kernel);
    return std::make_unique<DepthwiseRoutine>(plan, kernel);
  }

  OperandLayout layout_of(int input) const override {
    return input == kWeight ? OperandLayout{.is_direct = true, .is_dense = true} : OperandLayout();
  }
};

}  // namespace
}  // namespace depthwise

const KernelFamily& depthwise_family() {
  static const depthwise::Family kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
