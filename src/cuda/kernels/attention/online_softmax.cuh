// One thread's share of an attention's softmax, a tile of keys at a time, as in FlashAttention.
#pragma once

#include "attention_scheduler.cuh"

namespace steppe {

/// Scores and results lie as the tensor cores leave them. Of each 16 rows by 8 columns, a thread has two adjacent
/// columns in two rows that are 8 apart, and the four threads of a quad share those rows.
///
/// With `Traits::kZeroesNans`, a row whose softmax is NaN has weights of zero.
template <class Traits, int kMmasM, int kTileN>
class OnlineSoftmax {
 public:
  using Arguments = typename Traits::Arguments;
  using Scores = float[kMmasM][kTileN / 2];

  /// `query` is the thread's first row.
  STEPPE_DEVICE OnlineSoftmax(const Arguments& args, int batch, int query)
      : args_(args), p_(args.problem), batch_(batch), query_(query) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) row_max_[i] = minus_infinity();
  }

  /// Turns products into weights. Returns whether `rescale` must be applied to the results so far, which is the same
  /// for a whole warp. `columns_of(place, key)` gives the `Score::Columns` of the key at that place in the tile.
  template <class ColumnsOf>
  STEPPE_DEVICE bool update(Scores& scores, const KeyTile& tile, ColumnsOf columns_of) {
    float scale = p_.scale;
    if (Traits::kHasScoreFunction && tile.needs_score_function) {
      apply_score_function(scores, tile.key, columns_of);
      scale = 1.F;
    }
    if (tile.key + kTileN > p_.keys) {
      const int left = p_.keys - tile.key - place_of(0);
      for_each(scores,
               [&](float& score, int /*row*/, int j) { score = j / 2 * 8 + j % 2 < left ? score : minus_infinity(); });
    }
    float shifts[kRows];
    const bool has_moved = raise_maxima(scores, scale, shifts);
    const float factor = scale * kLog2E;
    for_each(scores, [&](float& score, int i, int /*column*/) {
      score = quick_exp2(fmaf(score, factor, shifts[i]));
      row_sum_[i] += score;
    });
    return has_moved;
  }

  template <int kCount>
  STEPPE_DEVICE void rescale(float (&sums)[kMmasM][kCount]) const {
    for_each(sums, [&](float& sum, int i, int /*column*/) { sum *= fades_[i]; });
  }

  /// Divides by each row's total, and runs the epilogue on pairs of columns.
  template <int kCount>
  STEPPE_DEVICE void finish(float (&sums)[kMmasM][kCount], int value_column) const {
    constexpr int kSlice = value_slice_size(Traits::kValueSize);
    constexpr int kWholeColumns = Traits::kValueSize - (value_slices(Traits::kValueSize) - 1) * kSlice;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      float total = row_sum_[i] + __shfl_xor_sync(~0U, row_sum_[i], 1);
      total += __shfl_xor_sync(~0U, total, 2);
      const float scale = p_.keys == 0 || (Traits::kZeroesNans && !(total > 0.F)) ? 0.F : quick_divide(1.F, total);
      if (query_ + 8 * i >= p_.queries) continue;
#pragma unroll
      for (int j = 0; j < (kSlice + 7) / 8 * 2; j += 2) {
        const int column = value_column + place_of(j);
        if (4 * j + 8 > kWholeColumns && column >= Traits::kValueSize) continue;
        float values[2] = {at(sums, i, j) * scale, at(sums, i, j + 1) * scale};
        evaluate<typename Traits::Epilogue>(args_, batch_, query_ + 8 * i, value_column / 2 + 2 * j + threadIdx.x % 4,
                                            values);
      }
    }
  }

 private:
  static constexpr int kRows = 2 * kMmasM;
  /// How far a score may pass its row's maximum before the results are rescaled: the weight, at most 245, still fits a
  /// half. After the first tile, that is seldom.
  static constexpr float kSlack = 5.5F;
  /// From here on, scaling a maximum before subtracting it would lose too much.
  static constexpr float kHugeMax = 1000.F;

  static STEPPE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
  /// Where the thread's column `j` is in the tile.
  static STEPPE_DEVICE int place_of(int j) { return j / 2 * 8 + threadIdx.x % 4 * 2 + j % 2; }

  template <int kCount>
  static STEPPE_DEVICE float& at(float (&tile)[kMmasM][kCount], int i, int j) {
    return tile[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
  }

  template <int kCount, class Visit>
  static STEPPE_DEVICE void for_each(float (&tile)[kMmasM][kCount], Visit visit) {
#pragma unroll
    for (int n = 0; n < kMmasM * kCount; ++n) visit(at(tile, n % kRows, n / kRows), n % kRows, n / kRows);
  }

  template <class ColumnsOf>
  STEPPE_DEVICE void apply_score_function(Scores& scores, int first_key, ColumnsOf columns_of) const {
    using Score = typename Traits::Score;
    for_each(scores, [&](float& score, int i, int j) {
      const int query = min(query_ + 8 * i, p_.queries - 1);
      const int key = min(first_key + place_of(j), p_.keys - 1);
      float value[1] = {score * p_.scale};
      Score::finish(args_, batch_, query, key, columns_of(place_of(j), key), Score::fetch(args_, batch_, query, key),
                    value, key == first_key + place_of(j));
      score = value[0];
    });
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
      float peak = max_or_nan(row_max_[i], max_or_nan(peaks[i], __shfl_xor_sync(~0U, peaks[i], 1)));
      peak = max_or_nan(peak, __shfl_xor_sync(~0U, peak, 2));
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
};

}  // namespace steppe
