#pragma once

#include <fmt/format.h>

#include <algorithm>

#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/stage.h"

namespace steppe::cuda {

/// The tensor as one matrix, whose lines are its last axis.
inline Stack rows_of(const Shape& shape) { return Stack::of(shape, static_cast<int>(shape.size()) - 1); }

/// A routine whose operands, results and extents are all generated code, and whose launch follows from bounds alone.
class SpecialRoutine : public GeneratedRoutine {
 public:
  bool prepare(Frame& frame, const Control& control, Launch& launch) const final {
    std::vector<std::int64_t> bounds;
    for (const Wanted extent : extents_) bounds.push_back(most(frame, extent));
    const std::int64_t blocks = blocks_for(bounds, control.phase);
    if (blocks == 0) return false;
    SpecialProblem problem{scratch_ < 0 ? nullptr : static_cast<char*>(frame.addresses[scratch_])};
    if (symbol_ >= 0)
      problem = {problem.scratch, static_cast<long long*>(frame.addresses[count_buffer_]) + symbol_, symbol_};
    launch.grid = {static_cast<unsigned>(blocks), 1, 1};
    launch.block = {block_, 1, 1};
    launch.shared_bytes = shared_bytes_;
    launch.variant = variant_for(bounds);
    launch.cluster = cluster_;
    finish_launch(frame, control, bounds, problem, launch);
    return true;
  }

 protected:
  SpecialRoutine(const Plan& plan, const Kernel& kernel, const Shape& extents, unsigned block, unsigned shared_bytes)
      : GeneratedRoutine(plan),
        plan_(plan),
        kernel_(kernel),
        support_(print_extents(plan, kernel, signature, extents)),
        block_(block),
        shared_bytes_(shared_bytes),
        scratch_(kernel.scratch),
        count_buffer_(plan.count_buffer),
        symbol_(kernel.head->defined_count()) {
    for (const Expr& extent : extents) extents_.push_back(want_bound(extent));
  }

  /// `bounds` are those of the extents.
  virtual std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int phase) const = 0;
  virtual int variant_for(const std::vector<std::int64_t>& /*bounds*/) const { return 0; }
  /// Writes the parameter. A routine that gave `add_kernel` members of its own adds them here.
  virtual void finish_launch(Frame& frame, const Control& control, const std::vector<std::int64_t>& /*bounds*/,
                             const SpecialProblem& problem, Launch& launch) const {
    write_arguments(frame, control, launch, problem);
  }
  /// At most what fills the chip `times` over.
  std::int64_t capped(std::int64_t blocks, int times) const {
    return std::min<std::int64_t>(blocks, times * card_.multiprocessors);
  }

  // Only for constructors:
  void add_input(std::string_view name, int input, const Stack& stack, int lanes = 1) {
    support_ += print_input(name, plan_, kernel_, signature, kernel_.head->inputs[input], stack, lanes);
  }
  void add_rows(std::string_view name, int input) {
    add_input(name, input, rows_of(kernel_.head->inputs[input].shape()));
  }
  void add_result(int lanes = 1) { add_result(rows_of(kernel_.head.shape()), lanes); }
  void add_result(const Stack& stack, int lanes) {
    support_ += print_epilogue(plan_, kernel_, signature, stack, lanes);
  }
  void add_support(std::string_view code) { support_ += code; }
  /// `members` follow the problem in the kernel's arguments.
  void add_kernel(std::string_view header, const std::string& call, std::string_view members = "") {
    const std::string bounds = fmt::to_string(block_) + (blocks_per_sm_ > 0 ? fmt::format(", {}", blocks_per_sm_) : "");
    add_source(
        {header, fmt::format("SpecialProblem problem;{}", members), support_, bounds, fmt::format("  {};\n", call)});
  }

  unsigned cluster_ = 1;
  /// The compiler leaves registers for this many blocks on a multiprocessor; 0 lets it choose.
  int blocks_per_sm_ = 0;

 private:
  const Plan& plan_;
  const Kernel& kernel_;
  std::string support_;
  std::vector<Wanted> extents_;
  unsigned block_;
  unsigned shared_bytes_;
  int scratch_;
  int count_buffer_;
  int symbol_;
};

}  // namespace steppe::cuda
