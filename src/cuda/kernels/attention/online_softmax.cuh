// One thread's share of an attention's softmax, a tile of keys at a time, as in FlashAttention.
#pragma once

#include "attention_bias.cuh"
#include "attention_scheduler.cuh"

namespace steppe {

STEPPE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

/// With `Traits::kZeroesNans`, a row whose softmax is NaN has weights of zero.
template <class Traits>
STEPPE_DEVICE float reciprocal_of_total(float total) {
  return Traits::kZeroesNans && !(total > 0.F) ? 0.F : quick_divide(1.F, total);
}

/// A layout says which scores and results a thread has. This one is how the tensor cores leave them: of each 16 rows by
/// 8 columns, two adjacent columns in two rows that are 8 apart. The four threads of a quad share those rows.
struct MmaLayout {
  static constexpr int kRowStep = 8, kLanesPerRow = 4, kLaneStep = 1;

  /// The thread's first key in a tile, and its first pair of columns in a row of results.
  static STEPPE_DEVICE int own_key() { return threadIdx.x % 4 * 2; }
  static STEPPE_DEVICE int own_pair() { return threadIdx.x % 4; }
  /// From its first key or column to its `j`th.
  static constexpr int key_offset(int j) { return j / 2 * 8 + j % 2; }
  static constexpr int column_offset(int j) { return key_offset(j); }
  /// The last thread's first column.
  static constexpr int kLastOwnColumn = 6;
};

template <class Traits, int kRowPairs, int kTileN, class Layout = MmaLayout>
class OnlineSoftmax {
 public:
  using Arguments = typename Traits::Arguments;
  using Scores = float[kRowPairs][2 * kTileN / Layout::kLanesPerRow];

  /// The thread's row `i` and column `j`.
  template <int kCount>
  static STEPPE_DEVICE float& at(float (&tile)[kRowPairs][kCount], int i, int j) {
    return tile[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
  }

  /// `query` is the thread's first row.
  STEPPE_DEVICE OnlineSoftmax(const Arguments& args, int batch, int query)
      : args_(args), p_(args.problem), batch_(batch), query_(query) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) row_max_[i] = minus_infinity();
  }

  /// Issues the loads of a tile's biases, which `update` adds.
  STEPPE_DEVICE void prefetch(const KeyTile& tile) { bias_.prefetch(args_, batch_, query_, tile.key); }

  /// Turns products into weights. Returns whether `rescale` must be applied to the results so far, which is the same
  /// for a whole warp. `columns_of(place, key)` gives the `Score::Columns` of the key at that place in the tile. The
  /// first row of the tile's states is the warp's.
  template <class ColumnsOf>
  STEPPE_DEVICE bool update(Scores& scores, const KeyTile& tile, ColumnsOf columns_of) {
    return update(scores, tile, columns_of, [] {});
  }

  /// The same, but it calls `on_move` as soon as `rescale` is due. No branch then follows the exponentials, so they can
  /// run under the product that takes them.
  template <class ColumnsOf, class OnMove>
  STEPPE_DEVICE bool update(Scores& scores, const KeyTile& tile, ColumnsOf columns_of, OnMove on_move) {
    float scale = p_.scale;
    if constexpr (Traits::kHasBias) {
      bias_.for_each(args_, batch_, query_, tile.key,
                     [&](int i, int j, float bias) { at(scores, i, j) = fmaf(at(scores, i, j), p_.scale, bias); });
      scale = 1.F;
    }
    if constexpr (Traits::kBlockSize > 0) {
      if (tile.state(0) != kClearBlock || tile.state(kBlocks - 1) != kClearBlock) {
        apply_blocks(scores, tile, columns_of);
        scale = 1.F;
      }
    } else if constexpr (Traits::kHasScoreFunction) {
      for_each(scores, [&](float& score, int i, int j) { apply_score_function(score, i, j, tile.key, columns_of); });
      scale = 1.F;
    }
    if (tile.key + kTileN > p_.keys) {
      const int left = p_.keys - tile.key - Layout::own_key();
      for_each(scores, [&](float& score, int /*row*/, int j) {
        score = Layout::key_offset(j) < left ? score : minus_infinity();
      });
    }
    float shifts[kRows];
    const bool has_moved = raise_maxima(scores, scale, shifts);
    if (has_moved) on_move();
    const float factor = scale * kLog2E;
    for_each(scores, [&](float& score, int i, int /*column*/) {
      score = quick_exp2(fmaf(score, factor, shifts[i]));
      row_sum_[i] += score;
    });
    return has_moved;
  }

  template <int kCount>
  STEPPE_DEVICE void rescale(float (&sums)[kRowPairs][kCount]) const {
    for_each(sums, [&](float& sum, int i, int /*column*/) { sum *= fades_[i]; });
  }

  /// Divides by each row's total, and runs the epilogue on pairs of columns. One of several splits stores its results
  /// as they are.
  template <bool kMaySplit, int kCount>
  STEPPE_DEVICE void finish(float (&sums)[kRowPairs][kCount], int value_column) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float total = across_row(row_sum_[i], [](float a, float b) { return a + b; });
      const int query = query_ + Layout::kRowStep * i;
      if (query >= p_.queries) continue;
      if (kMaySplit && p_.splits > 1) {
        const int row = (blockIdx.y * p_.batch.value + batch_) * p_.queries + query;
        if (value_column == 0 && Layout::own_key() == 0) store(p_.partial_statistics + 2 * row, {row_max_[i], total});
        float* results = p_.partial_results + row * partial_pitch(Traits::kValueSize);
        for_each_pair(sums, i, value_column, [&](int pair, float a, float b) { store(results + 2 * pair, {a, b}); });
      } else {
        const float scale = p_.keys == 0 ? 0.F : reciprocal_of_total<Traits>(total);
        for_each_pair(sums, i, value_column, [&](int pair, float a, float b) {
          float values[2] = {a * scale, b * scale};
          evaluate<typename Traits::Epilogue>(args_, batch_, query, pair, values);
        });
      }
    }
  }

 private:
  static constexpr int kRows = 2 * kRowPairs;
  /// Of the mask, across a tile.
  static constexpr int kBlocks = Traits::kBlockSize > 0 && kTileN > Traits::kBlockSize ? 2 : 1;
  /// How far a score may pass its row's maximum before the results are rescaled: the weight, at most 245, still fits a
  /// half. After the first tile, that is seldom.
  static constexpr float kSlack = 5.5F;
  /// From here on, scaling a maximum before subtracting it would lose too much.
  static constexpr float kHugeMax = 1000.F;

  template <int kCount, class Visit>
  static STEPPE_DEVICE void for_each(float (&tile)[kRowPairs][kCount], Visit visit) {
#pragma unroll
    for (int n = 0; n < kRowPairs * kCount; ++n) visit(at(tile, n % kRows, n / kRows), n % kRows, n / kRows);
  }

  /// Visits the results of row `i` that lie inside the values.
  template <int kCount, class Visit>
  static STEPPE_DEVICE void for_each_pair(float (&sums)[kRowPairs][kCount], int i, int value_column, Visit visit) {
    constexpr int kSlice = value_slice_size(Traits::kValueSize);
    constexpr int kWholeColumns = Traits::kValueSize - (value_slices(Traits::kValueSize) - 1) * kSlice;
#pragma unroll
    for (int j = 0; j < kCount / 2; j += 2) {
      const int offset = Layout::column_offset(j);
      const int pair = value_column / 2 + offset / 2 + Layout::own_pair();
      if (offset >= kSlice) continue;
      if (offset + Layout::kLastOwnColumn < kWholeColumns || 2 * pair < Traits::kValueSize)
        visit(pair, at(sums, i, j), at(sums, i, j + 1));
    }
  }

  /// Gives every thread of a row the same bits.
  template <class Combine>
  static STEPPE_DEVICE float across_row(float value, Combine combine) {
#pragma unroll
    for (int lanes = 1; lanes < Layout::kLanesPerRow; lanes *= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, lanes * Layout::kLaneStep));
    return value;
  }

  /// Adding a bias has scaled it already.
  STEPPE_DEVICE float scaled(float score) const { return Traits::kHasBias ? score : score * p_.scale; }

  template <class ColumnsOf>
  STEPPE_DEVICE void apply_score_function(float& score, int i, int j, int first_key, ColumnsOf columns_of) const {
    using Score = typename Traits::Score;
    const int place = Layout::own_key() + Layout::key_offset(j);
    const int query = min(query_ + Layout::kRowStep * i, p_.queries - 1);
    const int key = min(first_key + place, p_.keys - 1);
    float value[1] = {scaled(score)};
    Score::finish(args_, batch_, query, key, columns_of(place, key), Score::fetch(args_, batch_, query, key), value,
                  key == first_key + place);
    score = value[0];
  }

  /// Only a mixed block reads the mask.
  template <class ColumnsOf>
  STEPPE_DEVICE void apply_blocks(Scores& scores, const KeyTile& tile, ColumnsOf columns_of) const {
    constexpr int kColumns = kTileN / kBlocks / Layout::kLanesPerRow;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      const auto for_each_in_block = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kRows * kColumns; ++n) {
          const int i = n % kRows, j = block * kColumns + n / kRows;
          visit(at(scores, i, j), i, j);
        }
      };
      if (tile.state(block) == kMixedBlock) {
        for_each_in_block([&](float& score, int i, int j) { apply_score_function(score, i, j, tile.key, columns_of); });
      } else {
        const bool is_clear = tile.state(block) == kClearBlock;
        for_each_in_block(
            [&](float& score, int /*row*/, int /*column*/) { score = is_clear ? scaled(score) : minus_infinity(); });
      }
    }
  }

  /// Leaves `scores`, `scale` and `shifts` such that a weight is 2 ^ (score * scale * log2(e) + shift).
  STEPPE_DEVICE bool raise_maxima(Scores& scores, float& scale, float (&shifts)[kRows]) {
    float peaks[kRows];
    for_each(scores, [&](float score, int i, int j) { peaks[i] = j == 0 ? score : max_or_nan(peaks[i], score); });
    bool must_move = false;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      peaks[i] = __fmul_rn(peaks[i], scale);
      must_move |= !(peaks[i] <= row_max_[i] + kSlack) | !(fabsf(row_max_[i]) <= kHugeMax);
      shifts[i] = row_max_[i] * -kLog2E;
    }
    if (!__any_sync(~0U, must_move)) return false;

    bool is_huge = false;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float peak =
          max_or_nan(row_max_[i], across_row(peaks[i], [](float a, float b) { return max_or_nan(a, b); }));
      peaks[i] = peak == minus_infinity() ? 0.F : peak;
      const float fade = quick_exp(row_max_[i] - peaks[i]);
      row_max_[i] = peak;
      row_sum_[i] *= fade;
      fades_[i] = Traits::kZeroesNans ? fmaxf(fade, 0.F) : fade;
      shifts[i] = peaks[i] * -kLog2E;
      is_huge |= !(fabsf(peaks[i]) <= kHugeMax);
    }
    if (__any_sync(~0U, is_huge)) {
      for_each(scores, [&](float& score, int i, int /*column*/) {
        score = __fmul_rn(score, scale) - peaks[i];
        if constexpr (Traits::kZeroesNans) score = fmaxf(score, minus_infinity());
        shifts[i] = 0.F;
      });
      scale = 1.F;
    }
    return true;
  }

  const Arguments& args_;
  const AttentionProblem& p_;
  int batch_;
  int query_;
  float row_max_[kRows];
  float row_sum_[kRows] = {};
  float fades_[kRows];
  AttentionBias<Traits, kRows, kTileN, Layout> bias_;
};

}  // namespace steppe
