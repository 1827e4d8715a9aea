// The family for `prim::Depthwise`: depthwise.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/fail.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/depthwise/schedule.h"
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

/// The struct `Inner`, which takes the convolution's results through the maps before the windows.
std::string print_inner(const Plan& plan, const Kernel& kernel, Signature& signature) {
  const Value inner = kernel.head->inputs[kInner];
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Points points = vector_points(writer, Stack::of(inner.shape(), 2), Layout::kProductLanes);
  FusedCode code(plan, kernel, writer);
  for (const Value member : kernel.members) {
    if (member->is<prim::Scores>()) code.bind(member, points, value_arguments(writer, Layout::kProductLanes));
  }
  const Registers values = code.evaluate(inner, points);
  for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  return print_stage("Inner", plan, kernel, signature, writer.finish());
}

/// The struct `Epilogue`. Where the kernel has sums, its `values` become those that it stores.
std::string print_results(const Plan& plan, const Kernel& kernel, Signature& signature) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Points points = vector_points(writer, Stack::of(kernel.head.shape(), 2), Layout::kLanes);
  FusedCode code(plan, kernel, writer);
  code.bind(kernel.head, points, value_arguments(writer, Layout::kLanes));
  code.store_root(points);
  if (kernel.scratch >= 0) {
    const Registers values = code.evaluate(kernel.root, points);
    for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  }
  return print_stage("Epilogue", plan, kernel, signature, writer.finish());
}

class DepthwiseRoutine final : public GeneratedRoutine {
 public:
  DepthwiseRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan), sums_(kernel.scratch) {
    const Value head = kernel.head;
    const prim::Depthwise& primitive = *head->as<prim::Depthwise>();
    const Value x = head->inputs[kX];
    shape_.window = WindowShape::of(primitive.window);
    shape_.channels = static_cast<int>(head.dim(-1).offset());
    batch_ = want(head.dim(0));
    slots_ = want(sums_ >= 0 ? prim::TileSums::slots(head.shape()) : 0);
    for (int axis = 0; axis < 2; ++axis) {
      axes_.at(axis) = {.extent = want(head.dim(axis + 1)),
                        .inner_extent = want((primitive.conv ? head->inputs[kInner] : x).dim(axis + 1)),
                        .pad = want(primitive.window.before[axis]),
                        .x_extent = want(x.dim(axis + 1)),
                        .x_pad = want(primitive.conv ? primitive.conv->before[axis] : 0)};
    }
    kind = "depthwise";
    detail = sums_ >= 0 ? "tiles, with sums" : "tiles";

    std::string support = primitive.conv ? print_convolved_source(plan, kernel) : print_copied_source(plan, kernel);
    reversible_input = first_input();
    support += fmt::format("using Window = {};\n", config_of(shape_.window));
    const Value filters = head->inputs[kFilters];
    if (!primitive.takes_max)
      support +=
          print_input("Filters", plan, kernel, signature, filters, Stack::of(filters.shape(), 1), Layout::kLanes);
    support += print_results(plan, kernel, signature);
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
    ProblemShape shape = shape_;
    shape.batch = get(frame, batch_);
    shape.slots = get(frame, slots_);
    DepthwiseProblem p;
    for (std::size_t axis = 0; axis < 2; ++axis) {
      const Axis& wanted = axes_.at(axis);
      p.extents[axis] = shape.extents.at(axis) = static_cast<int>(get(frame, wanted.extent));
      p.inner_extents[axis] = shape.inner_extents.at(axis) = static_cast<int>(get(frame, wanted.inner_extent));
      p.pads[axis] = static_cast<int>(get(frame, wanted.pad));
      p.x_extents[axis] = static_cast<int>(get(frame, wanted.x_extent));
      p.x_pads[axis] = static_cast<int>(get(frame, wanted.x_pad));
    }
    if (shape.batch == 0 || p.extents[0] == 0 || p.extents[1] == 0) return false;
    const Schedule s = schedule_for(shape);
    const std::int64_t blocks = shape.batch * s.tile_blocks * s.chunk_blocks;
    if (std::max(blocks, s.tiles) > std::numeric_limits<int>::max() / 2) {
      fail(ErrorKind::kInvalidArgument, "{} pictures of {} by {} pixels are more than a GPU can convolve at once.",
           shape.batch, p.extents[0], p.extents[1]);
    }
    describe_schedule(shape, s, p);
    if (shape.operand != nullptr) p.weights = reinterpret_cast<const char*>(address_of(frame, weights_));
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
  struct Axis {
    Wanted extent = 0;
    Wanted inner_extent = 0;
    Wanted pad = 0;
    Wanted x_extent = 0;
    Wanted x_pad = 0;
  };

  std::string print_x(const Plan& plan, const Kernel& kernel, int lanes, int overflow) {
    const Value x = kernel.head->inputs[kX];
    return print_input("InputValues", plan, kernel, signature, x, Stack::of(x.shape(), 2), lanes) +
           fmt::format(
               "struct Input : InputValues {{\n  static constexpr int kLanes = {}, kOverflow = {};\n"
               "  static constexpr bool kHasWholeVectors = {};\n}};\n",
               lanes, overflow, x.dim(-1).offset() % lanes == 0);
  }

  std::string print_copied_source(const Plan& plan, const Kernel& kernel) {
    shape_.element_bytes = stores_only_halves(plan, kernel) ? 2 : 4;
    return print_x(plan, kernel, kVectorBytes / shape_.element_bytes, -1) + "using Source = CopiedInner<Input>;\n";
  }

  std::string print_convolved_source(const Plan& plan, const Kernel& kernel) {
    const Value head = kernel.head;
    const Value x = head->inputs[kX];
    const OperandTraits& operand = card_.operand(x.dtype(), plan.target.precision_of(head->sources));
    shape_.operand = &operand;
    shape_.conv = WindowShape::of(head->as<prim::Depthwise>()->conv.value());
    shape_.x_channels = static_cast<int>(x.dim(-1).offset());
    detail = fmt::format("{} mma.sync, {}", operand.name, detail);
    weights_ = want_operand(plan, kernel.operands[kWeight].value());
    packed_weights = weights_.buffer;
    int overflow = -1;
    const auto stored = plan.placements.find(x);
    const DType given = stored != plan.placements.end() ? plan.buffers[stored->second.buffer].dtype : x.dtype();
    if (operand.may_overflow && given != operand.dtype) {
      const int source = head->sources.empty() ? -1 : head->sources.front();
      overflow = ProgramWriter(plan, signature).add_failure({Failure::Kind::kHalfOverflow, source});
    }
    std::string support = print_x(plan, kernel, shape_.x_lanes(), overflow);
    support += print_inner(plan, kernel, signature);
    return support + fmt::format("using Source = ConvolvedInner<{}, {}, Input, Inner>;\n", operand.device_name,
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
    p.channels = shape.channels;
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
    p.x_channels = shape.x_channels;
    p.steps = shape.steps();
    p.vectors = divisor_for(shape.vectors());
    p.patch_pixel_bytes = shape.patch_pixel_bytes();
    p.weights_offset = s.weights_offset;
    p.patch_offset = s.patch_offset;
  }

  ProblemShape shape_;
  int sums_;
  Operand weights_;
  Wanted batch_ = 0;
  Wanted slots_ = 0;
  std::array<Axis, 2> axes_;
};

class Family final : public FamilyOf<DepthwiseRoutine> {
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
