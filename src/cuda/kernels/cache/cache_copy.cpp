#include "cuda/kernels/cache/cache_copy.h"

#include <fmt/format.h>

#include "cuda/kernels/cache/cache_problem.cuh"

namespace steppe::cuda {
namespace {

class CopyRoutine final : public MergedRoutine {
 public:
  CopyRoutine(const Plan& plan, const std::vector<int>& kernels) : MergedRoutine(plan) {
    kind = "copies";
    const RowCopy copy = as_row_copy(plan, plan.kernels[kernels.front()]).value();
    rows_ = want(copy.rows);
    length_ = want(copy.length);
    pitch_ = want(copy.pitch);
    for (const int index : kernels) {
      const Kernel& kernel = plan.kernels[index];
      const Operand from = want_operand(plan, plan.placements.at(kernel.root));
      places_.emplace_back(from, want_operand(plan, kernel.stores[0]));
      signature.buffers.back().written = true;
    }
    add_source({.header = "cache_copy.cuh",
                .members = "CopyProblem problem;",
                .bounds = fmt::to_string(kCopyThreads),
                .body = "  copy_rows(args);\n"});
  }

  bool always_replaces(int /*kernel*/) const override { return true; }
  bool replaces(Frame& /*frame*/, int /*kernel*/) const override { return true; }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    const std::int64_t length = get(frame, length_);
    CopyProblem problem{
        .vectors = get(frame, rows_) * length, .gap = get(frame, pitch_) - length, .length = divisor_for(length)};
    if (problem.vectors == 0) return false;
    for (std::size_t i = 0; i < places_.size(); ++i) {
      problem.from[i] = address_of(frame, places_[i].first);
      problem.to[i] = address_of(frame, places_[i].second);
    }
    launch.grid = {static_cast<unsigned>(divide_up(problem.vectors, kCopyThreads * kCopiedAtOnce)),
                   static_cast<unsigned>(places_.size()), 1};
    launch.block = {kCopyThreads, 1, 1};
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  Wanted rows_ = 0;
  Wanted length_ = 0;
  Wanted pitch_ = 0;
  std::vector<std::pair<Operand, Operand>> places_;
};

}  // namespace

std::optional<RowCopy> as_row_copy(const Plan& plan, const Kernel& kernel) {
  const Value input = kernel.root;
  // With 32-bit indices, a row's length fits a `Divisor`.
  if (!kernel.copies || !input->is<prim::Input>() || plan.target.wide_indices) return std::nullopt;
  const Placement& to = kernel.stores[0];
  if (plan.buffers[to.buffer].home != Buffer::Home::kOutput || plan.buffers[to.buffer].dtype != input.dtype())
    return std::nullopt;
  int axis = input.rank() - 1;
  Expr length = 1;
  for (; axis >= 0 && to.strides[axis] == length; --axis) length = length * input.dim(axis);
  const Expr pitch = axis >= 0 ? to.strides[axis] : length;
  Expr rows = 1;
  for (; axis >= 0 && to.strides[axis] == pitch * rows; --axis) rows = rows * input.dim(axis);
  const auto lanes = static_cast<std::int64_t>(kVectorBytes / size_of(input.dtype()));
  const auto is_whole = [&](const Expr& elements) { return elements.known_factor() % lanes == 0; };
  if (axis >= 0 || !is_whole(length) || !is_whole(pitch) || !is_whole(to.offset)) return std::nullopt;
  return RowCopy{rows, floor_div(length, lanes), floor_div(pitch, lanes)};
}

std::unique_ptr<MergedRoutine> make_copy_routine(const Plan& plan, const std::vector<int>& kernels) {
  return std::make_unique<CopyRoutine>(plan, kernels);
}

}  // namespace steppe::cuda
