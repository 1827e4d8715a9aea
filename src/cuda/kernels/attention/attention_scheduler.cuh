// Which queries a block takes, and which tiles of keys it visits. `Traits` is generated: see attention/routine.cpp.
#pragma once

#include "attention_problem.cuh"
#include "prelude.cuh"

namespace steppe {

struct AttentionWork {
  int batch;
  int query;
  int value_column;
  int first_key;
  int end_key;
};

/// With `kMaySplit`, the grid has a row for each split of the keys.
template <class Traits, int kTileM, bool kMaySplit>
STEPPE_DEVICE AttentionWork attention_work(const AttentionProblem& p, int item) {
  constexpr int kSlices = value_slices(Traits::kValueSize);
  const int first_key = kMaySplit ? blockIdx.y * p.split_keys : 0;
  const int end_key = kMaySplit ? first_key + min(p.split_keys, p.keys - first_key) : p.keys;
  const int value_column = item % kSlices * value_slice_size(Traits::kValueSize);
  item /= kSlices;
  const int inner = take_remainder(item, p.is_query_major ? p.batch : p.query_tiles);
  if (p.is_query_major) return {inner, (p.query_tiles.value - 1 - item) * kTileM, value_column, first_key, end_key};
  return {item, inner * kTileM, value_column, first_key, end_key};
}

/// For a grid with fewer blocks than `items`. Every second wave goes backwards, which evens out work that shrinks from
/// item to item.
template <class Traits, int kTileM, bool kMaySplit, class Visit>
STEPPE_DEVICE void for_each_attention_work(const AttentionProblem& p, int items, Visit visit) {
#pragma unroll 1
  for (unsigned first = 0, place = blockIdx.x; first + place < items; first += gridDim.x, place = gridDim.x - 1 - place)
    visit(attention_work<Traits, kTileM, kMaySplit>(p, first + place));
}

/// What a block of the mask does to its scores.
enum BlockState : unsigned { kHiddenBlock = 0, kClearBlock = 1, kMixedBlock = 3 };

struct KeyTile {
  static constexpr int kStateBits = 2, kRowBits = 2 * kStateBits, kBits = 3 * kRowBits;
  /// The low bit of every state.
  static constexpr unsigned kEachBlock = 0x555;

  int key;
  /// Of the mask's blocks under the tile, which are up to three down and two across.
  unsigned states;

  STEPPE_DEVICE bool needs_score_function() const { return (states & kEachBlock << 1) != 0; }
  /// Of a block in the first row.
  STEPPE_DEVICE unsigned state(int across) const { return states >> kStateBits * across & kMixedBlock; }
  STEPPE_DEVICE KeyTile row(int down) const { return {key, states >> kRowBits * down & ((1 << kRowBits) - 1)}; }
};

/// Passes over the keys that the mask hides from all of a block's queries. A tile starts at the first block of the mask
/// that is not hidden. A whole warp uses it: each lane looks at one of the next 32 starts.
template <class Traits, int kTileM, int kTileN>
class KeyTiles {
 public:
  using Arguments = typename Traits::Arguments;

  STEPPE_DEVICE KeyTiles(const Arguments& args, const AttentionWork& work)
      : args_(args), work_(work), next_key_(work.first_key) {}

  /// Past the last, its key is at least the work's `end_key`.
  STEPPE_DEVICE KeyTile next() {
    if constexpr (kBlock == 0) {
      next_key_ += kTileN;
      return {next_key_ - kTileN, KeyTile::kEachBlock * (Traits::kHasScoreFunction ? kMixedBlock : kClearBlock)};
    } else {
      constexpr int kStep = kTileN < kBlock ? kTileN : kBlock;
      constexpr unsigned kFirstColumn = 0x111;
      for (; starts_ == 0; next_key_ += kWarpSize * kStep) {
        if (next_key_ >= work_.end_key) return {next_key_, kHiddenBlock};
        own_states_ = states_from(next_key_ + threadIdx.x % kWarpSize * kStep);
        starts_ = __ballot_sync(~0U, own_states_ & kFirstColumn);
      }
      const int lane = __ffs(starts_) - 1;
      const int key = next_key_ - (kWarpSize - lane) * kStep;
      starts_ &= ~(((1U << kTileN / kStep) - 1) << lane);
      if (kTileN > kStep) next_key_ = max(next_key_, key + kTileN);
      return {key, __shfl_sync(~0U, own_states_, lane)};
    }
  }

 private:
  static constexpr int kBlock = Traits::kBlockSize;

  /// Keys past the work's end count as hidden.
  STEPPE_DEVICE unsigned states_from(int key) const {
    static_assert(kTileM <= 3 * kBlock && kTileN <= 2 * kBlock);
    const AttentionProblem& p = args_.problem;
    unsigned states = 0;
#pragma unroll
    for (int m = 0; m * kBlock < kTileM; ++m) {
#pragma unroll
      for (int n = 0; n * kBlock < kTileN; ++n) {
        int block[1];
        evaluate<typename Traits::Blocks>(args_, work_.batch, min(work_.query + m * kBlock, p.queries - 1) / kBlock,
                                          min(key + n * kBlock, p.keys - 1) / kBlock, block);
        const bool is_visible = key + n * kBlock < work_.end_key && (block[0] & Traits::kIsVisible);
        const unsigned state = !is_visible ? kHiddenBlock : block[0] & Traits::kIsMasked ? kMixedBlock : kClearBlock;
        states |= state << (KeyTile::kRowBits * m + KeyTile::kStateBits * n);
      }
    }
    return states;
  }

  const Arguments& args_;
  AttentionWork work_;
  /// The first that no lane has looked at, and that no tile covers.
  int next_key_;
  unsigned starts_ = 0;
  unsigned own_states_ = 0;
};

}  // namespace steppe
