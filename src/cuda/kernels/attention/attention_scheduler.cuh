// Which queries a block takes, and which tiles of keys it visits. `Traits` is generated: see attention/routine.cpp.
#pragma once

#include "attention_problem.cuh"
#include "prelude.cuh"

namespace steppe {

struct AttentionWork {
  int batch;
  int query;
  int value_column;
};

template <class Traits, int kTileM>
STEPPE_DEVICE AttentionWork attention_work(const AttentionProblem& p, int item) {
  constexpr int kSlices = value_slices(Traits::kValueSize);
  const int value_column = item % kSlices * value_slice_size(Traits::kValueSize);
  item /= kSlices;
  const int inner = take_remainder(item, p.is_query_major ? p.batch : p.query_tiles);
  if (p.is_query_major) return {inner, (p.query_tiles.value - 1 - item) * kTileM, value_column};
  return {item, inner * kTileM, value_column};
}

struct KeyTile {
  int key;
  /// Otherwise the scaled products are the scores, and no mask is read.
  bool needs_score_function;
};

/// Passes over the tiles that the mask hides from all of a block's queries. A whole warp uses it: each lane looks at
/// one of the next 32 tiles.
template <class Traits, int kTileM, int kTileN>
class KeyTiles {
 public:
  using Arguments = typename Traits::Arguments;

  STEPPE_DEVICE KeyTiles(const Arguments& args, const AttentionWork& work) : args_(args), work_(work) {}

  /// Past the last, its key is at least the number of keys.
  STEPPE_DEVICE KeyTile next() {
    if constexpr (Traits::kBlockSize == 0) {
      next_key_ += kTileN;
      return {next_key_ - kTileN, Traits::kHasScoreFunction};
    } else {
      for (; visible_ == 0; next_key_ += kWarpSize * kTileN) {
        if (next_key_ >= args_.problem.keys) return {next_key_, false};
        const int state = state_of(next_key_ + threadIdx.x % kWarpSize * kTileN);
        visible_ = __ballot_sync(~0U, state & Traits::kIsVisible);
        masked_ = __ballot_sync(~0U, state & Traits::kIsMasked);
      }
      const int lane = __ffs(visible_) - 1;
      visible_ &= visible_ - 1;
      return {next_key_ - (kWarpSize - lane) * kTileN, (masked_ >> lane & 1) != 0};
    }
  }

 private:
  STEPPE_DEVICE int state_of(int key) const {
    constexpr int kBlock = Traits::kBlockSize;
    const AttentionProblem& p = args_.problem;
    int state = 0;
    if (key >= p.keys) return state;
#pragma unroll
    for (int m = 0; m < kTileM; m += kBlock) {
#pragma unroll
      for (int n = 0; n < kTileN; n += kBlock) {
        int block[1];
        evaluate<typename Traits::Blocks>(args_, work_.batch, min(work_.query + m, p.queries - 1) / kBlock,
                                          min(key + n, p.keys - 1) / kBlock, block);
        state |= block[0];
      }
    }
    return state;
  }

  const Arguments& args_;
  AttentionWork work_;
  int next_key_ = 0;
  unsigned visible_ = 0;
  unsigned masked_ = 0;
};

}  // namespace steppe
