// Attention of a few queries over a cache. The heads of a group are the rows of one tile, so they read their keys and
// values once. Those go straight to registers, and the warps split them.
#pragma once

#include "decoding_layout.cuh"
#include "online_softmax.cuh"
#if __CUDA_ARCH__ == 900
#include "sm90_intrinsics.cuh"
#endif

namespace steppe {

/// With `kKnowsExtents`, no extent depends on a count, so addresses are known before the kernel begins.
template <class Traits, bool kKnowsExtents>
class DecodingAttention {
  using Arguments = typename Traits::Arguments;
  using Index = typename Arguments::Index;
  using T = typename ElementOf<Traits::kType>::Type;

 public:
  STEPPE_DEVICE explicit DecodingAttention(const Arguments& args) : args_(args), p_(args.problem), d_(args.decoding) {
    int item = blockIdx.x;
    rank_ = take_remainder(item, d_.cluster);
    first_row_ = take_remainder(item, d_.row_tiles) * kDecodingRows;
    first_head_ = item * d_.group.value;
    rows_ = min(d_.group.value * p_.queries - first_row_, kDecodingRows);
    own_ = row_at(min(lane() / 4, rows_ - 1));
  }

  STEPPE_DEVICE void run() {
    open_cluster();
    if constexpr (!kKnowsExtents) begin_kernel(args_.control);
    Index offsets[3];
    evaluate<typename Traits::Offsets>(args_, own_.batch, 0, 0, offsets);
#pragma unroll
    for (int i = 0; i < 3; ++i) matrices_[i] = static_cast<const T*>(args_.operands.bases[i]) + offsets[i];
    const int start = blockIdx.y * p_.split_keys;
    const int end = start + min(p_.split_keys, p_.keys - start);
    const int first = start + (warp() * d_.cluster.value + rank_) * kTileKeys;
    const int step = warps() * d_.cluster.value * kTileKeys;
    if constexpr (kKnowsExtents) {
      if (first + lane() % kTileKeys < end) prefetch(first + lane() % kTileKeys);
      begin_kernel(args_.control);
    }
#pragma unroll
    for (int i = 0; i < kKeyVectors; ++i) queries_[i] = load_vector(0, own_.query, 4 * i + lane() % 4, kHeadSize);
    unsigned next_state = state_at(first);
#pragma unroll
    for (int n = 0; n < 4 * kKeyVectors; ++n) queries_[n / 4].words[n % 4] = operand(queries_[n / 4].words[n % 4]);
#pragma unroll 1
    for (int key = first; key < end; key += min(step, end - key)) {
      const unsigned state = next_state;
      next_state = state_at(key + min(step, end - key));
      // The first tile's loads do not wait to learn whether it is hidden.
      if (key == first || __any_sync(~0U, state != kHiddenBlock)) attend(key, state);
    }
    share_results();
    __syncthreads();
    combine();
    end_kernel(args_.control);
  }

 private:
  static constexpr OperandType kType = Traits::kType;
  static constexpr int kHeadSize = Traits::kHeadSize, kValueSize = Traits::kValueSize;
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr DecodingLayout kLayout{sizeof(T), kHeadSize, kValueSize};
  static constexpr int kTileKeys = kLayout.tile_keys(), kRowBytes = kLayout.row_bytes();
  /// Of its row, a thread has every fourth vector of a query or a key, and every eighth of a value.
  static constexpr int kKeyVectors = (kHeadSize / kLanes + 3) / 4, kValueVectors = (kValueSize / kLanes + 7) / 8;
  /// A thread has the scores of two neighbours among each eight keys, and loads the values of the same keys.
  static constexpr int kOwnKeys = kTileKeys / 4;
  static constexpr int kQuads = kValueSize / 4;
  using Words = Vector<T, kLanes>;

  struct Row {
    int batch;
    int query;
  };

  struct Partial {
    float values[4];
    float peak;
    float total;
  };

  static STEPPE_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static STEPPE_DEVICE int warp() { return threadIdx.x / kWarpSize; }
  static STEPPE_DEVICE int warps() { return blockDim.x / kWarpSize; }
  static STEPPE_DEVICE int own_key(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }
  static STEPPE_DEVICE unsigned operand(unsigned word) {
    return kType == OperandType::kTf32 ? before_truncation(word) : word;
  }
  /// What scores are taken less, given their maximum.
  static STEPPE_DEVICE float shift_for(float peak) { return peak == minus_infinity() ? 0.F : peak; }

  /// With `kZeroesNans`, only the total takes a weight that is NaN. A NaN among the values still reaches the result.
  static STEPPE_DEVICE float for_values(float weight) { return Traits::kZeroesNans ? fmaxf(weight, 0.F) : weight; }

  /// The cluster's blocks come first, and then the warps.
  static STEPPE_DEVICE char* partial_at(int part, int row) {
    return shared_memory() + kVectorBytes + (part * kDecodingRows + row) * kRowBytes;
  }

  STEPPE_DEVICE Row row_at(int row) const {
    row += first_row_;
    const int head = take_remainder(row, d_.group);
    return {first_head_ + head, row};
  }

  STEPPE_DEVICE Words load_vector(int matrix, int row, int vector, int length) const {
    const T* from = matrices_[matrix] + row * static_cast<Index>(args_.operands.row_strides[matrix]);
    return load<kLanes, false>(from + vector * kLanes, length % (8 * kLanes) == 0 || vector * kLanes < length);
  }

  /// Brings a key and its value to L2, which any later store to them goes through too.
  STEPPE_DEVICE void prefetch(int key) const {
    constexpr int kSectorPair = 64 / sizeof(T);
#pragma unroll
    for (int matrix = 1; matrix < 3; ++matrix) {
      const T* row = matrices_[matrix] + key * static_cast<Index>(args_.operands.row_strides[matrix]);
#pragma unroll
      for (int at = 0; at < (matrix == 1 ? kHeadSize : kValueSize); at += kWarpSize / kTileKeys * kSectorPair)
        prefetch_to_l2(row + min(at + lane() / kTileKeys * kSectorPair, (matrix == 1 ? kHeadSize : kValueSize) - 1));
    }
  }

  STEPPE_DEVICE unsigned state_at(int key) const {
    if constexpr (Traits::kBlockSize == 0) {
      return Traits::kHasScoreFunction ? kMixedBlock : kClearBlock;
    } else {
      int block[1];
      evaluate<typename Traits::Blocks>(args_, own_.batch, own_.query / Traits::kBlockSize,
                                        min(key, p_.keys - 1) / Traits::kBlockSize, block);
      return !(block[0] & Traits::kIsVisible) ? kHiddenBlock : block[0] & Traits::kIsMasked ? kMixedBlock : kClearBlock;
    }
  }

  /// The instruction's lower eight rows are zeros.
  static STEPPE_DEVICE void multiply(float& first, float& second, unsigned a0, unsigned a1, unsigned b0, unsigned b1) {
    float sums[] = {first, second, 0.F, 0.F};
    const unsigned a[] = {a0, 0, a1, 0};
    mma_sync<kType>(sums, a, b0, b1);
    first = sums[0], second = sums[1];
  }

  /// Keys past the last repeat that one, with a weight of zero.
  STEPPE_DEVICE void attend(int first_key, unsigned state) {
    Words keys[kTileKeys / 8][kKeyVectors];
    Words values[kOwnKeys][kValueVectors];
#pragma unroll
    for (int n = 0; n < kTileKeys / 8 * kKeyVectors; ++n) {
      const int j = n / kKeyVectors, i = n % kKeyVectors;
      keys[j][i] = load_vector(1, min(first_key + 8 * j + lane() / 4, p_.keys - 1), 4 * i + lane() % 4, kHeadSize);
    }
#pragma unroll
    for (int n = 0; n < kOwnKeys * kValueVectors; ++n) {
      const int j = n / kValueVectors, i = n % kValueVectors;
      values[j][i] = load_vector(2, min(first_key + own_key(j), p_.keys - 1), 8 * i + lane() / 4, kValueSize);
    }
    float scores[kOwnKeys] = {};
#pragma unroll
    for (int n = 0; n < kTileKeys / 8 * kKeyVectors * 2; ++n) {
      const int j = n % (kTileKeys / 8), i = n / (kTileKeys / 4), word = n / (kTileKeys / 8) % 2 * 2;
      const unsigned* query = queries_[i].words + word;
      const unsigned* key = keys[j][i].words + word;
      multiply(scores[2 * j], scores[2 * j + 1], query[0], query[1], operand(key[0]), operand(key[1]));
    }
    weigh(scores, first_key, state);
    if (Traits::kBlockSize == 0 || __any_sync(~0U, state != kHiddenBlock)) add_values(scores, values);
  }

  /// Turns products into weights, and fades the results so far.
  STEPPE_DEVICE void weigh(float (&scores)[kOwnKeys], int first_key, unsigned state) {
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      scores[j] *= p_.scale;
      if constexpr (Traits::kHasBias)
        scores[j] += bias_at<Traits>(args_, own_.batch, own_.query, first_key + own_key(j));
    }
    if (Traits::kHasScoreFunction && state == kMixedBlock) {
#pragma unroll
      for (int j = 0; j < kOwnKeys; ++j) {
        float score[] = {scores[j]};
        evaluate<typename Traits::Score>(args_, own_.batch, own_.query, min(first_key + own_key(j), p_.keys - 1),
                                         score);
        scores[j] = score[0];
      }
    }
    float peak = peak_;
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      if (state == kHiddenBlock || own_key(j) >= p_.keys - first_key) scores[j] = minus_infinity();
      peak = max_or_nan(peak, scores[j]);
    }
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2) peak = max_or_nan(peak, __shfl_xor_sync(~0U, peak, lanes));
    const float fade = quick_exp(peak_ - shift_for(peak));
    peak_ = peak;
    total_ *= fade;
#pragma unroll
    for (int j = 0; j < kOwnKeys; ++j) {
      const float weight = quick_exp(scores[j] - shift_for(peak));
      total_ += weight;
      scores[j] = for_values(weight);
    }
#pragma unroll
    for (int n = 0; n < kValueVectors * 2 * kLanes; ++n) sums_[n / (2 * kLanes)][n % (2 * kLanes)] *= for_values(fade);
  }

  /// One instruction takes one element of each thread's vector, so a thread's results are two whole vectors.
  STEPPE_DEVICE void add_values(const float (&weights)[kOwnKeys], const Words (&values)[kOwnKeys][kValueVectors]) {
    constexpr int kPerWord = 4 / sizeof(T);
#pragma unroll
    for (int j = 0; j < kOwnKeys; j += 2 * kPerWord) {
      unsigned a[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (kPerWord == 2) {
          a[half] = pack<T, 2, float>({weights[j + 2 * half], weights[j + 2 * half + 1]}).words[0];
        } else {
          a[half] = operand(__float_as_uint(weights[j + half]));
        }
      }
#pragma unroll
      for (int n = 0; n < kValueVectors * kLanes; ++n) {
        const int i = n / kLanes, element = n % kLanes;
        unsigned b[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const unsigned first = values[j + half * kPerWord][i].words[element / kPerWord];
          const unsigned last = values[j + half * kPerWord + kPerWord - 1][i].words[element / kPerWord];
          b[half] = kPerWord == 1 ? operand(first) : __byte_perm(first, last, element % 2 == 0 ? 0x5410 : 0x7632);
        }
        multiply(sums_[i][element], sums_[i][kLanes + element], a[0], a[1], b[0], b[1]);
      }
    }
  }

  STEPPE_DEVICE void share_results() {
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2) total_ += __shfl_xor_sync(~0U, total_, lanes);
    if (lane() / 4 >= rows_) return;
    auto* row = reinterpret_cast<float*>(partial_at(d_.cluster.value + warp(), lane() / 4));
#pragma unroll
    for (int n = 0; n < kValueVectors * 2 * kLanes; n += 4) {
      const float* own = sums_[n / (2 * kLanes)] + n % (2 * kLanes);
      const int column = (n / (2 * kLanes) * 8 + lane() % 4 * 2) * kLanes + n % (2 * kLanes);
      if (column < kValueSize) store(row + column, {own[0], own[1], own[2], own[3]});
    }
    if (lane() % 4 == 0) store(row + kValueSize, {peak_, total_});
  }

  /// Four values of a row, from some partial results in their order.
  static STEPPE_DEVICE Partial merge(int first_part, int parts, int row, int quad) {
    const auto* first = reinterpret_cast<const float*>(partial_at(first_part, row));
    constexpr int kMost = kLayout.most_warps(), kPitch = kDecodingRows * kRowBytes / 4;
    Vector<float, 2> statistics[kMost];
    Partial merged{{}, minus_infinity(), 0.F};
#pragma unroll
    for (int part = 0; part < kMost; ++part) {
      statistics[part] = load<2, false>(first + min(part, parts - 1) * kPitch + kValueSize);
      merged.peak = max_or_nan(merged.peak, statistics[part][0]);
    }
#pragma unroll
    for (int part = 0; part < kMost; ++part) {
      const auto values = load<4, false>(first + part * kPitch + 4 * quad, part < parts);
      const float fade = part < parts ? quick_exp(statistics[part][0] - shift_for(merged.peak)) : 0.F;
      merged.total = fmaf(statistics[part][1], fade, merged.total);
#pragma unroll
      for (int j = 0; j < 4; ++j) merged.values[j] = fmaf(values[j], for_values(fade), merged.values[j]);
    }
    return merged;
  }

  STEPPE_DEVICE void finish(Partial partial, int row, int quad) const {
    const Row at = row_at(row);
    const float scale = p_.splits > 1 ? 1.F : reciprocal_of_total<Traits>(partial.total);
#pragma unroll
    for (int j = 0; j < 4; ++j) partial.values[j] *= scale;
    if (p_.splits > 1) {
      const int place = (blockIdx.y * p_.batch.value + at.batch) * p_.queries + at.query;
      if (quad == 0) store(p_.partial_statistics + 2 * place, {partial.peak, partial.total});
      store(p_.partial_results + place * kValueSize + 4 * quad, partial.values);
      return;
    }
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      float values[] = {partial.values[2 * pair], partial.values[2 * pair + 1]};
      evaluate<typename Traits::Epilogue>(args_, at.batch, at.query, 2 * quad + pair, values);
    }
  }

  STEPPE_DEVICE void open_cluster() const {
#if __CUDA_ARCH__ == 900
    if (d_.cluster.value == 1) return;
    if (threadIdx.x == 0 && rank_ == 0) {
      const unsigned barrier = shared_address(shared_memory());
      mbarrier_init(barrier, 1);
      fence_mbarrier_init();
      mbarrier_arrive_expect_tx(barrier, d_.cluster.value * rows_ * kRowBytes);
    }
    __syncthreads();
    cluster_arrive();
    cluster_wait();
#endif
  }

  /// Hands the block's results to the first of its cluster. Returns whether this is that block, which then has all.
  STEPPE_DEVICE bool gather_cluster() const {
#if __CUDA_ARCH__ == 900
    const unsigned barrier = shared_address(shared_memory());
    const unsigned full = address_in_peer(barrier, 0);
#pragma unroll 1
    for (int item = threadIdx.x; item < rows_ * kQuads; item += blockDim.x) {
      const int row = item / kQuads, quad = item % kQuads;
      const Partial own = merge(d_.cluster.value, warps(), row, quad);
      const unsigned to = address_in_peer(shared_address(partial_at(rank_, row)), 0);
      store_to_peer(to + quad * kVectorBytes, own.values[0], own.values[1], own.values[2], own.values[3], full);
      if (quad == 0) store_to_peer(to + kQuads * kVectorBytes, own.peak, own.total, 0.F, 0.F, full);
    }
    if (rank_ == 0) mbarrier_wait(barrier, 0);
#endif
    return rank_ == 0;
  }

  STEPPE_DEVICE void combine() const {
    const bool is_alone = d_.cluster.value == 1;
    if (!is_alone && !gather_cluster()) return;
#pragma unroll 1
    for (int item = threadIdx.x; item < rows_ * kQuads; item += blockDim.x) {
      const int row = item / kQuads, quad = item % kQuads;
      finish(merge(is_alone ? 1 : 0, is_alone ? warps() : d_.cluster.value, row, quad), row, quad);
    }
  }

  const Arguments& args_;
  const AttentionProblem& p_;
  const DecodingProblem& d_;
  int rank_;
  int first_head_;
  int first_row_;
  int rows_;
  Row own_;
  const T* matrices_[3];
  Words queries_[kKeyVectors];
  float peak_ = minus_infinity();
  float total_ = 0.F;
  float sums_[kValueVectors][2 * kLanes] = {};
};

}  // namespace steppe
