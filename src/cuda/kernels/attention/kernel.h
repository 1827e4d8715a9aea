// The interface of an attention kernel. A routine has one or two, and asks each in turn whether it takes a run.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cuda/codegen/generated_routine.h"
#include "cuda/kernels/attention/attention_problem.cuh"

namespace steppe::cuda {

class AttentionRoutine;

/// One compiled form of a kernel.
struct AttentionVariant {
  int source = 0;  ///< In `Routine::sources`.
  int tile_m = 0;  ///< Queries.
  int threads = 0;
  int shared_bytes = 0;
  /// Splitting the keys aims at so many blocks on a multiprocessor. With 0, the variant cannot split them.
  int split_blocks_per_sm = 0;
};

class AttentionKernel {
 public:
  virtual ~AttentionKernel() = default;

  /// Whether it can run these shapes and strides at all.
  virtual bool can_run(Frame& /*frame*/) const { return true; }
  /// The best of `variants`, or nothing if the routine's next kernel is better.
  virtual std::optional<int> choose_variant(Frame& frame) const = 0;
  /// The keys of one split, if it has a rule of its own for that.
  virtual std::optional<std::int64_t> split_keys(Frame& /*frame*/) const { return std::nullopt; }
  /// Writes the parameter of a launch whose grid has a block for each work item and split. It may narrow that grid.
  virtual void complete(Frame& frame, const Control& control, int variant, const AttentionProblem& problem,
                        Launch& launch) const = 0;
  /// Fills a launch that must come before that one, or returns false.
  virtual bool prepare_operands(Frame& /*frame*/, const Control& /*control*/, Launch& /*launch*/) const {
    return false;
  }

  std::vector<AttentionVariant> variants;
};

struct HeadSizes {
  int head = 0;
  int value = 0;
};

// Each `make` adds its sources to the routine, and is called only if the `fits` beside it holds.

bool fma_attention_fits(const Card& card, HeadSizes sizes);
std::unique_ptr<AttentionKernel> make_fma_attention(AttentionRoutine& routine);

bool sm80_attention_fits(const Card& card, const OperandTraits& operand, HeadSizes sizes);
/// If `yields_large_problems`, it has only the variant for small ones.
std::unique_ptr<AttentionKernel> make_sm80_attention(AttentionRoutine& routine, bool yields_large_problems);

bool decoding_attention_fits(const AttentionRoutine& routine, const Kernel& kernel);
std::unique_ptr<AttentionKernel> make_decoding_attention(AttentionRoutine& routine, const Plan& plan,
                                                         const Kernel& kernel);

bool sm90_attention_fits(const AttentionRoutine& routine, const Kernel& kernel);
std::unique_ptr<AttentionKernel> make_sm90_attention(AttentionRoutine& routine, const Kernel& kernel);

}  // namespace steppe::cuda
