// softmax(f(q kᵀ)) v by mma.sync, as FlashAttention-2 does it: a block takes some queries of one head past the keys, a
// tile at a time, and stores no scores.
#pragma once

#include "online_softmax.cuh"
#include "sm80_attention_layout.cuh"

namespace steppe {

template <class Traits>
struct WithoutBlocks : Traits {
  static constexpr int kBlockSize = 0;
};

/// Each warp has `kMmasM` times 16 queries, and a stage has `kTileN` keys. With one stage, the values load under the
/// product with the keys and the next keys under that with the values, which takes a second barrier.
template <class Traits, int kWarps, int kMmasM, int kTileN, int kStages, QueriesIn kQueriesIn, bool kMaySplit>
class Sm80Attention {
  using Arguments = typename Traits::Arguments;
  using T = typename ElementOf<Traits::kType>::Type;

 public:
  /// The grid has a block for each work item.
  static STEPPE_DEVICE void run(const Arguments& args) {
    Sm80Attention block(args, attention_work<Traits, kTileM, kMaySplit>(args.problem, blockIdx.x));
    begin_kernel(args.control);
    block.attend();
    end_kernel(args.control);
  }

  /// The grid may have fewer.
  static STEPPE_DEVICE void run_persistent(const Arguments& args) {
    const AttentionProblem& p = args.problem;
    const int items = p.batch.value * p.query_tiles.value * value_slices(Traits::kValueSize);
    begin_kernel(args.control);
    for_each_attention_work<Traits, kTileM, kMaySplit>(p, items, [&](const AttentionWork& work) {
      Sm80Attention(args, work).attend();
      __syncthreads();
    });
    end_kernel(args.control);
  }

 private:
  STEPPE_DEVICE Sm80Attention(const Arguments& args, const AttentionWork& work)
      : args_(args), p_(args.problem), work_(work), first_query_(work.query + first_row_of_warp() + lane() / 4) {}

  STEPPE_DEVICE void attend() {
    Index offsets[3];
    evaluate<typename Traits::Offsets>(args_, work_.batch, 0, 0, offsets);
#pragma unroll
    for (int i = 0; i < 3; ++i) matrices_[i] = static_cast<const T*>(args_.operands.bases[i]) + offsets[i];
    matrices_[2] += work_.value_column;
    KeyTiles<Traits, kTileM, kTileN> tiles(args_, work_);
    // The first keys are seldom hidden, so their loads do not wait for the mask's blocks.
    stage_ahead(work_.first_key, 0);
    Columns own_columns = fetch_columns({work_.first_key, kMixedBlock});
    if constexpr (kQueriesIn == QueriesIn::kRegisters) {
#pragma unroll
      for (int step = 0; step < kMmasK; ++step) load_queries(queries_[step], step);
    } else if constexpr (kQueriesIn == QueriesIn::kSharedMemory) {
      stage<kTileM, kKeyBytes, kKeyPitch>(0, work_.query, p_.queries, Traits::kHeadSize, kQueriesOffset);
    }
    KeyTile next = tiles.next();
    if (Traits::kBlockSize > 0 && next.key != work_.first_key) {
      cp_async_wait_all();
      stage_ahead(next.key, 0);
      own_columns = fetch_columns(next);
    }
    Softmax softmax(args_, work_.batch, first_query_);
#pragma unroll 1
    for (int stage = 0; next.key < work_.end_key; stage = other(stage)) {
      const KeyTile tile = next;
      next = tiles.next();
      auto* columns = reinterpret_cast<Columns*>(shared_memory() + stage + kTileN * (kKeyPitch + kValuePitch));
      const auto publish_columns = [&] {
        if (threadIdx.x < kTileN) columns[threadIdx.x] = own_columns;
      };
      const auto advance = [&] {
        cp_async_wait_all();
        __syncthreads();
        if (next.key >= work_.end_key) return;
        stage_ahead(next.key, other(stage));
        own_columns = fetch_columns(next);
      };
      if constexpr (kStages == 2) {
        publish_columns();
        advance();
      } else {
        cp_async_wait_all();
        __syncthreads();
        publish_columns();
        stage_values(tile.key, stage);
      }
      const KeyTile own = kTileM > kMaskBlock ? tile.row(first_row_of_warp() / kMaskBlock) : tile;
      // A warp may have no queries, as in decoding, or only hidden ones, as above a causal mask's diagonal.
      const bool is_idle = (kMaySplit && work_.query + first_row_of_warp() >= p_.queries) ||
                           (kTileM > kMaskBlock && own.state(0) == kHiddenBlock);
      Scores scores;
      if (!is_idle) {
#pragma unroll
        for (int n = 0; n < kMmasM * kTileN / 2; ++n) scores[n % kMmasM][n / kMmasM] = 0.F;
        softmax.prefetch(tile);
        if constexpr (kStage.keeps_queries()) {
          multiply_keys(scores, stage);
        } else {
          multiply_long_keys(scores, shared_memory() + stage);
        }
      }
      if constexpr (kStages == 1) advance();
      if (is_idle) continue;
      // With no path for a hidden block, the scores stay in the registers that the product left them in.
      const KeyTile visible{own.key, own.state(0) == kClearBlock ? kClearBlock : kMixedBlock};
      softmax.update(
          scores, visible, [&](int place, int /*key*/) { return columns[place]; }, [&] { softmax.rescale(sums_); });
      multiply_values(scores, stage + kTileN * kKeyPitch);
    }
    cp_async_wait_all();
    softmax.template finish<kMaySplit>(sums_, work_.value_column);
  }

  using Index = typename Arguments::Index;
  /// What the scores of one key need, such as its mask. One thread loads that for all.
  using Columns = typename Traits::Score::Columns;
  using Softmax = OnlineSoftmax<Traits, kMmasM, kTileN>;
  using Scores = typename Softmax::Scores;
  using QueryFragments = unsigned[kMmasM][4];
  static constexpr OperandType kType = Traits::kType;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTileM = kWarps * kMmasM * 16;
  static constexpr int kMaskBlock = Traits::kBlockSize > 0 ? Traits::kBlockSize : kTileM;
  static constexpr bool kIsPacked = sizeof(T) == 2;  ///< A register holds two elements.
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr AttentionStage kStage{sizeof(T), Traits::kHeadSize, Traits::kValueSize, kQueriesIn};
  static constexpr int kMmasK = kStage.key_bytes() / kMmaKBytes;
  static constexpr int kValueMmasN = kStage.value_mmas_n();
  static constexpr int kKeyPitch = kStage.key_pitch();
  static constexpr int kValuePitch = kStage.value_pitch();
  static constexpr int kStageBytes = kTileN * kStage.bytes_per_key(sizeof(Columns));
  static constexpr int kQueriesOffset = kStages * kStageBytes;
  static constexpr int kKeyBytes = kStage.key_bytes(), kValueBytes = kStage.value_bytes();

  static STEPPE_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static STEPPE_DEVICE int first_row_of_warp() { return threadIdx.x / kWarpSize * kMmasM * 16; }
  /// Stages go by their offsets in shared memory.
  static STEPPE_DEVICE int other(int stage) { return (kStages - 1) * kStageBytes - stage; }
  /// What is added to this address becomes part of the instruction that uses it.
  static STEPPE_DEVICE char* shared_at(int offset) { return shared_memory() + opaque(offset); }

  STEPPE_DEVICE Columns fetch_columns(const KeyTile& tile) const {
    const int key = tile.key + threadIdx.x;
    const bool is_needed = tile.needs_score_function() && threadIdx.x < kTileN && key < p_.keys;
    return is_needed ? Traits::Score::fetch_columns(args_, work_.batch, key) : Columns{};
  }

  static STEPPE_DEVICE unsigned operand(unsigned word) {
    return kType == OperandType::kTf32 ? before_truncation(word) : word;
  }

  STEPPE_DEVICE const T* row_of(int matrix, int row) const {
    return matrices_[matrix] + row * static_cast<Index>(args_.operands.row_strides[matrix]);
  }

  /// The 4 bytes from `column` on, with zeros past `length`.
  static STEPPE_DEVICE unsigned load_word(const T* row, int column, int length, bool exists) {
    if constexpr (kIsPacked && !Traits::kIsAligned) {
      return load<1, false>(row + column, exists && column < length).words[0] |
             load<1, false>(row + column + 1, exists && column + 1 < length).words[0] << 16;
    } else {
      return load<kLanes / 4, false>(row + column, exists && column < length).words[0];
    }
  }

  /// Copies `kRows` rows from `first` on, with zeros from row `end` and from column `length`.
  template <int kRows, int kRowBytes, int kPitch>
  STEPPE_DEVICE void stage(int matrix, int first, int end, int length, int to) const {
    constexpr int kBytes = Traits::kIsAligned ? kVectorBytes : 4;
    constexpr int kPieces = kRowBytes / kBytes;
    // Each thread keeps to one piece of the rows, or to a few if there are more pieces than threads.
    constexpr int kAcross = kPieces < kThreads ? kPieces : kThreads;
    constexpr int kAtOnce = kThreads / kAcross < kRows ? kThreads / kAcross : kRows;
    constexpr int kUnrolled = Traits::kIsAligned && __CUDA_ARCH__ >= 800 ? 16 : 8;
    if (kAtOnce * kAcross != kThreads && threadIdx.x >= kAtOnce * kAcross) return;
    const int line = threadIdx.x / kAcross;
    const auto stride = static_cast<Index>(args_.operands.row_strides[matrix]);
#pragma unroll
    for (int before = 0; before < kPieces; before += kAcross) {
      const int piece = before + threadIdx.x % kAcross;
      if (before + kAcross > kPieces && piece >= kPieces) break;
      const int column = piece * kBytes / sizeof(T);
      const int left = column < length ? end - first - line : 0;
      const T* row = row_of(matrix, first + line);
      char* own = shared_memory() + to + line * kPitch + piece * kBytes;
#pragma unroll kUnrolled
      for (int below = 0; below < kRows; below += kAtOnce, row += opaque(stride) * static_cast<Int64>(kAtOnce)) {
        if (kRows % kAtOnce != 0 && line + below >= kRows) break;
        if constexpr (Traits::kIsAligned) {
          cp_async(own + below * kPitch, row + column, below < left);
        } else {
          *reinterpret_cast<unsigned*>(own + below * kPitch) = load_word(row, column, length, below < left);
        }
      }
    }
  }

  STEPPE_DEVICE void stage_values(int first, int to) const {
    stage<kTileN, kValueBytes, kValuePitch>(2, first, p_.keys, Traits::kValueSize - work_.value_column,
                                            to + kTileN * kKeyPitch);
  }

  /// What a tile needs before its turn.
  STEPPE_DEVICE void stage_ahead(int first, int to) const {
    stage<kTileN, kKeyBytes, kKeyPitch>(1, first, p_.keys, Traits::kHeadSize, to);
    if constexpr (kStages == 2) stage_values(first, to);
  }

  STEPPE_DEVICE void load_queries(QueryFragments& fragments, int step) const {
#pragma unroll
    for (int i = 0; i < 2 * kMmasM; ++i) {
      const T* row = row_of(0, min(first_query_ + 8 * i, p_.queries - 1));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int column = (2 * step + half) * kLanes + lane() % 4 * (kLanes / 4);
        fragments[i / 2][half * 2 + i % 2] = operand(load_word(row, column, Traits::kHeadSize, true));
      }
    }
  }

  STEPPE_DEVICE void multiply_keys(Scores& scores, int stage) {
    const char* keys = shared_at(stage + (lane() / 16 * 8 + lane() % 8) * kKeyPitch + lane() / 8 % 2 * 16);
    const char* queries =
        shared_at(kQueriesOffset + (first_row_of_warp() + lane() % 16) * kKeyPitch + lane() / 16 * 16);
#pragma unroll
    for (int step = 0; step < kMmasK; ++step) {
      QueryFragments& a = queries_[kQueriesIn == QueriesIn::kRegisters ? step : 0];
      if constexpr (kQueriesIn == QueriesIn::kSharedMemory) {
        static_assert(kIsPacked);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) ldmatrix(a[i], queries + 16 * i * kKeyPitch + step * kMmaKBytes);
      }
#pragma unroll
      for (int j = 0; j < kTileN / 8; j += 2) {
        unsigned b[4];
        ldmatrix(b, keys + 8 * j * kKeyPitch + step * kMmaKBytes);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          mma_sync<kType>(scores[i] + 4 * j, a[i], operand(b[0]), operand(b[1]));
          mma_sync<kType>(scores[i] + 4 * j + 4, a[i], operand(b[2]), operand(b[3]));
        }
      }
    }
  }

  STEPPE_DEVICE Vector<T, kLanes> load_query_vector(int query, int column) const {
    const T* row = row_of(0, min(query, p_.queries - 1));
    if constexpr (Traits::kIsAligned) return load<kLanes, false>(row + column, column < Traits::kHeadSize);
    Vector<T, kLanes> vector;
#pragma unroll
    for (int i = 0; i < 4; ++i) vector.words[i] = load_word(row, column + i * kLanes / 4, Traits::kHeadSize, true);
    return vector;
  }

  /// A thread takes a whole vector of a query and of a key through two instructions. Both have the same order along K,
  /// which need not be the instruction's.
  STEPPE_DEVICE void multiply_long_keys(Scores& scores, const char* keys) const {
    static_assert(kMmasM == 1);
#pragma unroll 4
    for (int step = 0; step < kMmasK; step += 2) {
      const int column = (2 * step + lane() % 4) * kLanes;
      const Vector<T, kLanes> rows[] = {load_query_vector(first_query_, column),
                                        load_query_vector(first_query_ + 8, column)};
      unsigned a[2][4];
#pragma unroll
      for (int n = 0; n < 8; ++n) a[n / 4][n % 4] = operand(rows[n % 2].words[n / 2]);
#pragma unroll
      for (int j = 0; j < kTileN / 8; ++j) {
        const auto b =
            load<kLanes, false>(reinterpret_cast<const T*>(keys + (8 * j + lane() / 4) * kKeyPitch) + column);
#pragma unroll
        for (int i = 0; i < 2; ++i)
          mma_sync<kType>(scores[0] + 4 * j, a[i], operand(b.words[2 * i]), operand(b.words[2 * i + 1]));
      }
    }
  }

  STEPPE_DEVICE void multiply_values(const Scores& weights, int offset) {
    const char* values = shared_at(offset + (kIsPacked ? lane() % 16 * kValuePitch + lane() / 16 * 16
                                                       : lane() % 4 * 2 * kValuePitch + lane() / 4 * 4));
#pragma unroll
    for (int key = 0; key < kTileN; key += 2 * kLanes) {
      unsigned a[kMmasM][4];
#pragma unroll
      for (int n = 0; n < 4 * kMmasM; ++n) {
        const int word = n % 4;
        const float* own = weights[n / 4] + key / 2;
        if constexpr (kIsPacked) {
          a[n / 4][word] = pack<T, 2, float>({own[2 * word], own[2 * word + 1]}).words[0];
        } else {
          // A thread holds keys 2t and 2t + 1 where tf32 expects t and t + 4. The values are read in that order too.
          a[n / 4][word] = operand(__float_as_uint(own[word % 2 * 2 + word / 2]));
        }
      }
#pragma unroll
      for (int j = 0; j < kValueMmasN; j += 2) {
        unsigned b[4];
        if constexpr (kIsPacked) {
          ldmatrix_trans(b, values + key * kValuePitch + j * 16);
        } else {
#pragma unroll
          for (int word = 0; word < 4; ++word) {
            const char* row = values + (key + word % 2) * kValuePitch;
            b[word] = operand(reinterpret_cast<const unsigned*>(row)[(j + word / 2) * 8]);
          }
        }
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          mma_sync<kType>(sums_[i] + 4 * j, a[i], b[0], b[1]);
          mma_sync<kType>(sums_[i] + 4 * j + 4, a[i], b[2], b[3]);
        }
      }
    }
  }

  const Arguments& args_;
  const AttentionProblem& p_;
  AttentionWork work_;
  int first_query_;
  const T* matrices_[3];
  QueryFragments queries_[kQueriesIn == QueriesIn::kRegisters ? kMmasK : 1];
  float sums_[kMmasM][4 * kValueMmasN] = {};
};

}  // namespace steppe
