#include "cuda/kernels/depthwise/window_routine.h"

#include <fmt/format.h>

#include <limits>

#include "base/fail.h"
#include "cuda/codegen/stage.h"

namespace steppe::cuda::depthwise {

WindowRoutine::WindowRoutine(const Plan& plan, const Kernel& kernel)
    : GeneratedRoutine(plan),
      channels_(static_cast<int>(kernel.head.dim(-1).offset())),
      x_channels_(static_cast<int>(kernel.head->inputs[prim::Depthwise::kX].dim(-1).offset())),
      batch_(want(kernel.head.dim(0))) {
  using enum prim::Depthwise::Operand;
  const Value head = kernel.head;
  const prim::Depthwise& primitive = *head->as<prim::Depthwise>();
  const Value x = head->inputs[kX];
  for (int axis = 0; axis < 2; ++axis) {
    axes_.at(axis) = {.extent = want(head.dim(axis + 1)),
                      .inner_extent = want((primitive.conv ? head->inputs[kInner] : x).dim(axis + 1)),
                      .pad = want(primitive.window.before[axis]),
                      .x_extent = want(x.dim(axis + 1)),
                      .x_pad = want(primitive.conv ? primitive.conv->before[axis] : 0)};
  }
  kind = "depthwise";
  if (!primitive.conv) return;
  operand_ = &card_.operand(x.dtype(), plan.target.precision_of(head->sources));
  detail = fmt::format("{} mma.sync, ", operand_->name);
  weights_ = want_operand(plan, kernel.operands[kWeight].value());
  packed_weights = weights_.buffer;
}

std::string WindowRoutine::print_x(const Plan& plan, const Kernel& kernel, int lanes) {
  const Value x = kernel.head->inputs[prim::Depthwise::kX];
  const auto stored = plan.placements.find(x);
  const DType given = stored != plan.placements.end() ? plan.buffers[stored->second.buffer].dtype : x.dtype();
  int overflow = -1;
  if (operand_ != nullptr && operand_->may_overflow && given != operand_->dtype) {
    const int source = kernel.head->sources.empty() ? -1 : kernel.head->sources.front();
    overflow = ProgramWriter(plan, signature).add_failure({Failure::Kind::kHalfOverflow, source});
  }
  const std::string values = print_input("InputValues", plan, kernel, signature, x, Stack::of(x.shape(), 2), lanes);
  reversible_input = first_input();
  return values + fmt::format(
                      "struct Input : InputValues {{\n  static constexpr int kLanes = {}, kOverflow = {};\n"
                      "  static constexpr bool kHasWholeVectors = {};\n}};\n",
                      lanes, overflow, x_channels_ % lanes == 0);
}

std::string WindowRoutine::print_inner(const Plan& plan, const Kernel& kernel, int lanes) {
  const Value inner = kernel.head->inputs[prim::Depthwise::kInner];
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Points points = vector_points(writer, Stack::of(inner.shape(), 2), lanes);
  FusedCode code(plan, kernel, writer);
  for (const Value member : kernel.members) {
    if (member->is<prim::Scores>()) code.bind(member, points, value_arguments(writer, lanes));
  }
  const Registers values = code.evaluate(inner, points);
  for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  return print_stage("Inner", plan, kernel, signature, writer.finish());
}

std::string WindowRoutine::print_results(const Plan& plan, const Kernel& kernel, int lanes) {
  ProgramWriter writer(plan, signature, /*shareable=*/true);
  const Points points = vector_points(writer, Stack::of(kernel.head.shape(), 2), lanes);
  FusedCode code(plan, kernel, writer);
  code.bind(kernel.head, points, value_arguments(writer, lanes));
  code.store_root(points);
  if (kernel.scratch >= 0) {
    const Registers values = code.evaluate(kernel.root, points);
    for (int lane = 0; lane < values.size(); ++lane) writer.result(lane, values[lane]);
  }
  return print_stage("Epilogue", plan, kernel, signature, writer.finish());
}

DepthwiseProblem WindowRoutine::problem_in(Frame& frame) const {
  DepthwiseProblem p{.channels = channels_, .x_channels = x_channels_};
  if (operand_ != nullptr) p.weights = reinterpret_cast<const char*>(address_of(frame, weights_));
  for (std::size_t axis = 0; axis < 2; ++axis) {
    const Axis& wanted = axes_.at(axis);
    p.extents[axis] = static_cast<int>(get(frame, wanted.extent));
    p.inner_extents[axis] = static_cast<int>(get(frame, wanted.inner_extent));
    p.pads[axis] = static_cast<int>(get(frame, wanted.pad));
    p.x_extents[axis] = static_cast<int>(get(frame, wanted.x_extent));
    p.x_pads[axis] = static_cast<int>(get(frame, wanted.x_pad));
  }
  return p;
}

void WindowRoutine::check_tiles(std::int64_t count, Frame& frame) const {
  if (count > std::numeric_limits<int>::max() / 2) {
    fail(ErrorKind::kInvalidArgument, "{} pictures of {} by {} pixels are more than a GPU can convolve at once.",
         batch_in(frame), get(frame, axes_[0].extent), get(frame, axes_[1].extent));
  }
}

}  // namespace steppe::cuda::depthwise
