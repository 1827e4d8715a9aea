#pragma once

#include <array>

#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/attention/attention_problem.cuh"

namespace steppe::cuda {

/// What the attention kernels' routines share: the generated score function, mask blocks and epilogue.
class AttentionRoutine : public GeneratedRoutine {
 protected:
  AttentionRoutine(const Plan& plan, const Kernel& kernel);

  /// For tiles of so many queries.
  AttentionProblem problem_in(Frame& frame, int tile_m) const;
  /// The tiles of queries, for the whole batch and each slice of the values.
  std::int64_t work_items(const AttentionProblem& problem) const;
  bool is_empty(Frame& frame) const { return get(frame, batch_) == 0 || get(frame, queries_) == 0; }

  const OperandTraits& operand_;
  int head_size_;
  int value_size_;
  /// Whether all rows start and end at multiples of 16 bytes.
  bool is_aligned_;
  /// At least the size of `Score::Columns`.
  int column_bytes_ = 1;
  /// Queries, keys and values.
  std::array<Operand, 3> operands_{};
  std::array<Wanted, 3> row_strides_{};
  /// Ends with the struct `Traits`.
  std::string support_;

 private:
  std::string print_offsets(const Plan& plan, const Kernel& kernel, const Stack& stack);
  std::string print_score(const Plan& plan, const Kernel& kernel);

  prim::Attention attention_;
  Wanted batch_ = 0;
  Wanted queries_ = 0;
  Wanted keys_ = 0;
};

}  // namespace steppe::cuda
