// softmax(f(q kᵀ)) v as FlashAttention-2 does it, with no stored scores: a block takes some queries of one head past
// all keys, a tile at a time, and rescales its sums whenever a row's maximum rises.
#pragma once

#include "attention_problem.cuh"
#include "prelude.cuh"

namespace steppe {

/// Each warp has `kMmasM` times 16 queries, and a stage has `kTileN` keys. With `kAligned`,
/// rows start and end at multiples of 16 bytes. `Offsets` says where a head's matrices start. With `kZeroesNans`, a
/// row whose softmax is NaN has weights of zero: its total alone takes the NaN, so that its sums can be scaled by 0.
template <OperandType kType, int kHeadSize, int kValueSize, int kTileN, int kMmasM, bool kAligned, bool kZeroesNans,
          class Arguments, class Offsets, class Score, class Epilogue>
class Attention {
  using T = typename ElementOf<kType>::Type;

 public:
  STEPPE_DEVICE explicit Attention(const Arguments& args) : args_(args), p_(args.problem), batch_(blockIdx.x) {
    first_query_ =
        (take_remainder(batch_, p_.query_tiles) * kAttentionWarps + threadIdx.x / 32) * kMmasM * 16 + lane() / 4;
  }

  STEPPE_DEVICE void run() {
    begin_kernel(args_.control);
    Index offsets[3];
    evaluate<Offsets>(args_, batch_, 0, 0, offsets);
#pragma unroll
    for (int i = 0; i < 3; ++i) matrices_[i] = static_cast<const T*>(p_.bases[i]) + offsets[i];
    stage_tile(0, shared_memory());
    Columns own_columns = fetch_columns(0);
    load_queries();
#pragma unroll
    for (int i = 0; i < 2 * kMmasM; ++i) row_max_[i] = minus_infinity();
#pragma unroll 1
    for (int first = 0, side = 0; first < p_.keys; first += kTileN, side ^= 1) {
      char* tile = shared_memory() + side * kStageBytes;
      auto* columns = reinterpret_cast<Columns*>(tile + kTileN * (kKeyPitch + kValuePitch));
      if (threadIdx.x < kTileN) columns[threadIdx.x] = own_columns;
      cp_async_wait_all();
      __syncthreads();
      if (first + kTileN < p_.keys) {
        stage_tile(first + kTileN, shared_memory() + (side ^ 1) * kStageBytes);
        own_columns = fetch_columns(first + kTileN);
      }
      Scores scores = {};
      multiply_keys(scores, tile);
      adjust(scores, first, columns);
      online_softmax(scores);
      multiply_values(scores, tile + kTileN * kKeyPitch);
    }
    finish();
    end_kernel(args_.control);
  }

 private:
  using Index = typename Arguments::Index;
  /// What the scores of one key need, such as its mask. One thread loads that for all.
  using Columns = typename Score::Columns;
  using Scores = float[kMmasM][kTileN / 8][4];
  static constexpr bool kIsPacked = sizeof(T) == 2;  ///< A register holds two elements.
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr AttentionStage kStage{sizeof(T), kHeadSize, kValueSize};
  static constexpr int kMmasK = kStage.mmas_k();
  static constexpr int kValueMmasN = kStage.value_mmas_n();
  static constexpr int kKeyPitch = kStage.key_pitch();
  static constexpr int kValuePitch = kStage.value_pitch();
  static constexpr int kStageBytes = kTileN * (kKeyPitch + kValuePitch + sizeof(Columns));
  /// How far a score may pass its row's maximum before the sums are rescaled: the weight, at most 245, still fits a
  /// half.
  static constexpr float kSlack = 5.5F;
  /// From here on, scaling a maximum before subtracting it would lose too much.
  static constexpr float kHugeMax = 1000.F;

  static STEPPE_DEVICE int lane() { return threadIdx.x % 32; }
  static STEPPE_DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }
  static STEPPE_DEVICE float usable(float weight) { return kZeroesNans ? fmaxf(weight, 0.F) : weight; }
  static STEPPE_DEVICE int key_of(int first, int j) { return first + j / 2 * 8 + lane() % 4 * 2 + j % 2; }

  static STEPPE_DEVICE float& score_at(Scores& scores, int row, int j) {
    return scores[row / 2][j / 2][row % 2 * 2 + j % 2];
  }

  STEPPE_DEVICE Columns fetch_columns(int first) const {
    const int key = first + threadIdx.x;
    return threadIdx.x < kTileN && key < p_.keys ? Score::fetch_columns(args_, batch_, key) : Columns{};
  }

  static STEPPE_DEVICE unsigned operand(unsigned word) {
    return kType == OperandType::kTf32 ? before_truncation(word) : word;
  }

  STEPPE_DEVICE const T* row_of(int matrix, int row) const {
    return matrices_[matrix] + row * static_cast<Index>(p_.row_strides[matrix]);
  }

  /// The 4 bytes from `column` on, with zeros past `kLength`.
  template <int kLength>
  static STEPPE_DEVICE unsigned load_word(const T* row, int column, bool exists) {
    if constexpr (kIsPacked && !kAligned) {
      return load<1, false>(row + column, exists && column < kLength).words[0] |
             load<1, false>(row + column + 1, exists && column + 1 < kLength).words[0] << 16;
    } else {
      return load<kLanes / 4, false>(row + column, exists && column < kLength).words[0];
    }
  }

  template <int kLength, int kPitch>
  STEPPE_DEVICE void stage(int matrix, int first, char* to) const {
    constexpr int kBytes = kAligned ? 16 : 4;
    constexpr int kPieces = (kPitch - 16) / kBytes;
    // Each thread keeps to one piece of the rows.
    constexpr int kAtOnce = kAttentionThreads / kPieces < kTileN ? kAttentionThreads / kPieces : kTileN;
    if (kAtOnce * kPieces != kAttentionThreads && threadIdx.x >= kAtOnce * kPieces) return;
    const int key = threadIdx.x / kPieces;
    const int column = threadIdx.x % kPieces * kBytes / sizeof(T);
    const int left = column < kLength ? p_.keys - first - key : 0;
    const T* row = row_of(matrix, first + key);
    to += key * kPitch + column * sizeof(T);
#pragma unroll 8
    for (int below = 0; below < kTileN; below += kAtOnce, row += kAtOnce * p_.row_strides[matrix]) {
      if (kTileN % kAtOnce != 0 && key + below >= kTileN) break;
      if constexpr (kAligned) {
        cp_async(to + below * kPitch, row + column, below < left);
      } else {
        *reinterpret_cast<unsigned*>(to + below * kPitch) = load_word<kLength>(row, column, below < left);
      }
    }
  }

  STEPPE_DEVICE void stage_tile(int first, char* to) const {
    stage<kHeadSize, kKeyPitch>(1, first, to);
    stage<kValueSize, kValuePitch>(2, first, to + kTileN * kKeyPitch);
  }

  STEPPE_DEVICE void load_queries() {
#pragma unroll
    for (int i = 0; i < 2 * kMmasM; ++i) {
      const T* row = row_of(0, min(first_query_ + 8 * i, p_.queries - 1));
#pragma unroll
      for (int j = 0; j < 2 * kMmasK; ++j) {
        queries_[i / 2][j / 2][j % 2 * 2 + i % 2] =
            operand(load_word<kHeadSize>(row, j * kLanes + lane() % 4 * (kLanes / 4), true));
      }
    }
  }

  STEPPE_DEVICE void multiply_keys(Scores& scores, const char* keys) const {
#pragma unroll
    for (int step = 0; step < kMmasK; ++step) {
#pragma unroll
      for (int j = 0; j < kTileN / 8; j += 2) {
        unsigned b[4];
        ldmatrix(b, keys + (8 * j + lane() / 16 * 8 + lane() % 8) * kKeyPitch + step * 32 + lane() / 8 % 2 * 16);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          mma_sync<kType>(scores[i][j], queries_[i][step], operand(b[0]), operand(b[1]));
          mma_sync<kType>(scores[i][j + 1], queries_[i][step], operand(b[2]), operand(b[3]));
        }
      }
    }
  }

  /// Turns products into scores.
  STEPPE_DEVICE void adjust(Scores& scores, int first, const Columns* columns) const {
#pragma unroll
    for (int n = 0; n < 2 * kMmasM * kTileN / 4; ++n) {
      const int i = n % (2 * kMmasM);
      const int j = n / (2 * kMmasM);
      const int query = min(first_query_ + 8 * i, p_.queries - 1);
      const int key = min(key_of(first, j), p_.keys - 1);
      float value[1] = {score_at(scores, i, j)};
      Score::finish(args_, batch_, query, key, columns[key_of(0, j)], Score::fetch(args_, batch_, query, key), value,
                    key == key_of(first, j));
      score_at(scores, i, j) = value[0];
    }
    if (first + kTileN <= p_.keys) return;
#pragma unroll
    for (int n = 0; n < 2 * kMmasM * kTileN / 4; ++n) {
      if (key_of(first, n % (kTileN / 4)) >= p_.keys)
        score_at(scores, n / (kTileN / 4), n % (kTileN / 4)) = minus_infinity();
    }
  }

  /// Turns scores into weights relative to each row's maximum, which after the first tile seldom needs to move.
  STEPPE_DEVICE void online_softmax(Scores& scores) {
    float peaks[2 * kMmasM];
    float shifts[2 * kMmasM];
    bool must_move = false;
#pragma unroll
    for (int i = 0; i < 2 * kMmasM; ++i) {
      peaks[i] = row_max_[i];
#pragma unroll
      for (int j = 0; j < kTileN / 4; ++j) peaks[i] = fmaxf(peaks[i], score_at(scores, i, j));
      must_move |= (peaks[i] > row_max_[i] + kSlack) | (fabsf(row_max_[i]) > kHugeMax);
      shifts[i] = row_max_[i] * -kLog2E;
    }
    if (__any_sync(~0U, must_move)) {
#pragma unroll
      for (int i = 0; i < 2 * kMmasM; ++i) {
        float peak = fmaxf(peaks[i], __shfl_xor_sync(~0U, peaks[i], 1));
        peak = fmaxf(peak, __shfl_xor_sync(~0U, peak, 2));
        const float base = peak == minus_infinity() ? 0.F : peak;
        const float fade = quick_exp(row_max_[i] - base);
        row_max_[i] = peak;
        shifts[i] = 0.F;
        row_sum_[i] *= fade;
#pragma unroll
        for (int j = 0; j < kTileN / 4; ++j) score_at(scores, i, j) -= base;
#pragma unroll
        for (int j = 0; j < 2 * kValueMmasN; ++j) sums_[i / 2][j / 2][i % 2 * 2 + j % 2] *= usable(fade);
      }
    }
#pragma unroll
    for (int n = 0; n < 2 * kMmasM * kTileN / 4; ++n) {
      const int i = n % (2 * kMmasM);
      float& score = score_at(scores, i, n / (2 * kMmasM));
      const float weight = quick_exp2(fmaf(score, kLog2E, shifts[i]));
      row_sum_[i] += weight;
      score = usable(weight);
    }
  }

  STEPPE_DEVICE void multiply_values(const Scores& weights, const char* values) {
#pragma unroll
    for (int key = 0; key < kTileN; key += 2 * kLanes) {
      unsigned a[kMmasM][4];
#pragma unroll
      for (int n = 0; n < 4 * kMmasM; ++n) {
        const int word = n % 4;
        if constexpr (kIsPacked) {
          const float* pair = weights[n / 4][key / 8 + word / 2] + word % 2 * 2;
          a[n / 4][word] = pack<T, 2, float>({pair[0], pair[1]}).words[0];
        } else {
          // A thread holds keys 2t and 2t + 1 where tf32 expects t and t + 4. The values are read in that order too.
          a[n / 4][word] = operand(__float_as_uint(weights[n / 4][key / 8][word % 2 * 2 + word / 2]));
        }
      }
#pragma unroll
      for (int j = 0; j < kValueMmasN; j += 2) {
        unsigned b[4];
        if constexpr (kIsPacked) {
          ldmatrix_trans(b, values + (key + lane() % 16) * kValuePitch + (j + lane() / 16) * 16);
        } else {
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            const char* row = values + (key + lane() % 4 * 2 + word % 2) * kValuePitch;
            b[word] = operand(reinterpret_cast<const unsigned*>(row)[(j + word / 2) * 8 + lane() / 4]);
          }
        }
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          mma_sync<kType>(sums_[i][j], a[i], b[0], b[1]);
          mma_sync<kType>(sums_[i][j + 1], a[i], b[2], b[3]);
        }
      }
    }
  }

  STEPPE_DEVICE void finish() const {
#pragma unroll
    for (int i = 0; i < 2 * kMmasM; ++i) {
      float total = row_sum_[i] + __shfl_xor_sync(~0U, row_sum_[i], 1);
      total += __shfl_xor_sync(~0U, total, 2);
      const float scale = p_.keys == 0 || (kZeroesNans && !(total > 0.F)) ? 0.F : quick_divide(1.F, total);
      const int query = first_query_ + 8 * i;
      if (query >= p_.queries) continue;
#pragma unroll
      for (int j = 0; j < kValueMmasN; ++j) {
        const int pair = 4 * j + lane() % 4;
        if (8 * j + 8 > kValueSize && 2 * pair >= kValueSize) continue;
        float values[2] = {sums_[i / 2][j][i % 2 * 2] * scale, sums_[i / 2][j][i % 2 * 2 + 1] * scale};
        Epilogue::finish(args_, batch_, query, pair, Epilogue::fetch_columns(args_, batch_, pair),
                         Epilogue::fetch(args_, batch_, query, pair), values);
      }
    }
  }

  const Arguments& args_;
  const AttentionProblem& p_;
  int batch_;
  int first_query_;
  const T* matrices_[3];
  unsigned queries_[kMmasM][kMmasK][4];
  float row_max_[2 * kMmasM];
  float row_sum_[2 * kMmasM] = {};
  float sums_[kMmasM][kValueMmasN][4] = {};
};

}  // namespace steppe
