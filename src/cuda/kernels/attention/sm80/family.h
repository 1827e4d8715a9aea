// Attention by mma.sync, on any chip: sm80_attention.cuh.
#pragma once

#include "cuda/kernels/attention/routine.h"
#include "cuda/kernels/attention/sm80/sm80_attention_layout.cuh"
#include "cuda/kernels/family.h"

namespace steppe::cuda {

class Sm80AttentionRoutine : public AttentionRoutine {
 public:
  Sm80AttentionRoutine(const Plan& plan, const Kernel& kernel) : Sm80AttentionRoutine(plan, kernel, false) {}
  bool prepare(Frame& frame, const Control& control, Launch& launch) const override;

 protected:
  /// Its variants come first. If `yields_large_problems`, it has only the one for small problems.
  Sm80AttentionRoutine(const Plan& plan, const Kernel& kernel, bool yields_large_problems);

 private:
  struct Tile {
    int tile_n = 64;  ///< Keys.
    /// For each warp. Two halve the reads of shared memory.
    int mmas_m = 1;
    /// The occupancy that the registers must allow.
    int blocks_per_sm = 1;

    int tile_m() const { return kAttentionWarps * 16 * mmas_m; }  ///< Queries.
  };

  std::vector<Tile> tiles_;
  int bytes_per_key_ = 0;
};

class Sm80AttentionFamily : public AttentionFamily {
 public:
  bool accepts(const Card& card, const OperandTraits& operand, const Dim& head_size,
               const Dim& value_size) const override;
  OperandLayout layout_of(int input) const override;
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override;
};

}  // namespace steppe::cuda
