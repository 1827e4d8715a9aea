#pragma once

#include <array>

#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/stage.h"
#include "cuda/kernels/attention/kernel.h"
#include "cuda/kernels/attention/scratch.h"

namespace steppe::cuda {

/// Chooses among an attention's kernels in each run, and splits the keys if the blocks would not fill the card. It also
/// has what the kernels share: the operands, and the generated score function, mask blocks and epilogue.
class AttentionRoutine final : public GeneratedRoutine {
 public:
  AttentionRoutine(const Plan& plan, const Kernel& kernel, const AttentionScratch& scratch);

  /// A later kernel is asked first. The first one takes every run that it is offered.
  void add_kernel(std::unique_ptr<AttentionKernel> kernel) { kernels_.push_back(std::move(kernel)); }
  /// After the others.
  void add_combining_kernel();

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override;

  // For the kernels.

  using GeneratedRoutine::get;
  using GeneratedRoutine::parameter_name;
  using GeneratedRoutine::want;
  using GeneratedRoutine::Wanted;
  using GeneratedRoutine::write_arguments;

  const Card& card() const { return card_; }
  /// Adds a source that has the struct `Traits`, and returns its place.
  int add_variant(std::string_view header, std::string_view members, std::string_view bounds, std::string_view body);
  /// How many blocks of so many bytes fit a multiprocessor.
  int blocks_that_fit(int shared_bytes) const;

  std::int64_t batch(Frame& frame) const { return get(frame, batch_); }
  std::int64_t queries(Frame& frame) const { return get(frame, queries_); }
  std::int64_t keys(Frame& frame) const { return get(frame, keys_); }
  /// The tiles of queries, for the whole batch and each slice of the values.
  std::int64_t work_items(Frame& frame, int tile_m) const;
  /// As many as the scratch memory has room for.
  std::int64_t most_splits(Frame& frame) const;
  /// The keys of one split, or all of them.
  std::int64_t split_keys(Frame& frame, const AttentionVariant& variant) const;
  /// Of the queries, keys or values.
  std::byte* address_of_operand(Frame& frame, int matrix) const { return address_of(frame, operands_.at(matrix)); }
  std::int64_t row_stride(Frame& frame, int matrix) const { return get(frame, row_strides_.at(matrix)); }
  AttentionOperands operands(Frame& frame) const;
  bool masks_by_query() const { return attention_.masks_by_query; }
  bool may_split() const { return may_split_; }
  bool may_transpose() const { return main_phase_ > 0; }
  std::byte* transposed_values(Frame& frame) const { return scratch(frame) + get(frame, transposed_offset_); }

  const OperandTraits& operand;
  HeadSizes sizes;
  /// Whether all rows start and end at multiples of 16 bytes.
  bool is_aligned;
  /// At least the size of `Score::Columns`, unless that is empty.
  int column_bytes = 0;
  /// Whether the mask's blocks are classified.
  bool has_blocks = false;
  /// Of an element of the bias, or 0 with none.
  int bias_bytes = 0;

 private:
  struct Choice {
    const AttentionKernel* kernel;
    int variant;
  };

  std::string print_offsets(const Plan& plan, const Kernel& kernel, const Stack& stack);
  std::string print_score(const Plan& plan, const Kernel& kernel);
  std::byte* scratch(Frame& frame) const { return static_cast<std::byte*>(frame.addresses[scratch_]); }
  Choice choose(Frame& frame) const;
  AttentionProblem problem_in(Frame& frame, const AttentionKernel& kernel, const AttentionVariant& variant) const;

  prim::Attention attention_;
  std::vector<std::unique_ptr<AttentionKernel>> kernels_;
  /// Ends with the struct `Traits`.
  std::string support_;
  /// Queries, keys and values.
  std::array<Operand, 3> operands_{};
  std::array<Wanted, 3> row_strides_{};
  Wanted batch_ = 0;
  Wanted queries_ = 0;
  Wanted keys_ = 0;

  /// The buffer, or -1.
  int scratch_;
  bool may_split_;
  /// The values are transposed in the phase before it, and the splits are combined in the one after.
  int main_phase_;
  int combining_source_ = -1;
  Wanted most_partial_rows_;
  Wanted statistics_offset_;
  Wanted transposed_offset_;
};

}  // namespace steppe::cuda
