// softmax(f(q kᵀ)) v by TMA and wgmma, as FlashAttention-3 does it. Blocks are persistent. One warp loads, and each
// consumer warpgroup takes 64 queries past the keys. A tile's softmax runs under the product of the tile before with
// the values, and the warpgroups take turns at the tensor cores (ping-pong).
#pragma once

#include "online_softmax.cuh"
#include "sm90_attention_layout.cuh"
#include "sm90_stages.cuh"

namespace steppe {

template <class Traits, bool kMaySplit, int... kTileMembers>
class Sm90Attention {
  using Arguments = typename Traits::Arguments;

 public:
  STEPPE_DEVICE explicit Sm90Attention(const Arguments& args)
      : args_(args), base_(warp_uniform(shared_address(shared_memory()))) {}

  /// The maps lie in the kernel's parameter.
  STEPPE_DEVICE void run(const TensorMap (&maps)[3]) {
    if (threadIdx.x - kConsumers < 3) prefetch_tensor_map(maps[threadIdx.x - kConsumers]);
    if (threadIdx.x < kBarriers) {
      // The producer arrives for the keys, and again for their columns.
      const int fills = kStagesColumns && threadIdx.x / kMaxAttentionStages == kK ? 2 : 1;
      mbarrier_init(base_ + 8 * threadIdx.x, threadIdx.x < kBarriers / 2 ? fills : kConsumers / kWarpSize);
      fence_mbarrier_init();
    }
    __syncthreads();
    begin_kernel(args_.control);
    const int warp = warp_uniform(threadIdx.x / kWarpSize);
    if (warp >= kConsumers / kWarpSize) {
      if constexpr (kWarpgroups > 1) setmaxnreg_dec<kProducerRegisters>();
      if (warp == kConsumers / kWarpSize) for_each_work([&](const AttentionWork& work) { produce(maps, work); });
    } else {
      if constexpr (kWarpgroups > 1) setmaxnreg_inc<kConsumerRegisters>();
      if (warp / 4 == kWarpgroups - 1) pass_turn(warp / 4);
      for_each_work([&](const AttentionWork& work) { consume(work, warp); });
      if (warp / 4 == 0) await_turn(0);
      end_kernel(args_.control);
    }
  }

 private:
  static constexpr Sm90AttentionTile kTile{kTileMembers...};
  static constexpr int kWarpgroups = kTile.warpgroups, kConsumers = 4 * kWarpSize * kWarpgroups;
  static constexpr int kConsumerRegisters = kTile.consumer_registers(), kProducerRegisters = kTile.producer_registers();
  static constexpr int kTileM = kTile.tile_m(), kTileN = kTile.tile_n;
  static constexpr int kQueryStages = kTile.query_stages, kKeyStages = kTile.key_stages,
                       kValueStages = kTile.value_stages;
  static constexpr int kQueryBytes = kTile.query_bytes(Traits::kHeadSize),
                       kKeyBytes = kTile.key_bytes(Traits::kHeadSize);
  static constexpr int kValueBytes = kTile.value_bytes(Traits::kValueSize);
  static constexpr int kValueN = kTile.value_n(Traits::kValueSize), kHeaderBytes = kTile.header_bytes();
  static constexpr int kPanelElements = kPanelBytes / kTile.element_bytes, kMmaK = kMmaKBytes / kTile.element_bytes;
  static constexpr bool kTransposesValues = kTile.transposes_values();
  static constexpr int kBarriers = 2 * 3 * kMaxAttentionStages;

  /// What the scores of one key need, such as its mask. The producer loads that while the keys are on their way.
  using Columns = typename Traits::Score::Columns;
  static constexpr int kColumnSlots = kTile.column_slots();
  static constexpr bool kStagesColumns = sizeof(Columns) > 1 && sizeof(Columns) <= kTile.column_bytes;
  /// Whether the producer tells the consumers what each stage of keys holds.
  static constexpr bool kDescribesKeys = Traits::kBlockSize > 0 || kStagesColumns;
  /// In a description, after the tile's states.
  static constexpr int kIsLast = 1 << KeyTile::kBits, kSlotShift = KeyTile::kBits + 1;

  struct StagedKeys {
    KeyTile tile;
    int column_slot;
    bool is_last;
  };

  using Softmax = OnlineSoftmax<Traits, 1, kTileN>;
  using Scores = typename Softmax::Scores;
  using Weights = unsigned[kTileN / kMmaK][4];
  using Sums = float[1][kValueN / 2];
  enum Matrix { kQ, kK, kV };

  STEPPE_DEVICE unsigned full(Matrix matrix) const {
    return base_ + 8 * (matrix * kMaxAttentionStages + states_[matrix].stage);
  }
  STEPPE_DEVICE unsigned empty(Matrix matrix) const { return full(matrix) + 8 * kBarriers / 2; }
  STEPPE_DEVICE int2& description() const {
    return reinterpret_cast<int2*>(shared_memory() + 8 * kBarriers)[states_[kK].stage];
  }
  static STEPPE_DEVICE Columns* columns_in(int slot) {
    return reinterpret_cast<Columns*>(shared_memory() + kAttentionColumnsOffset) + slot * kTileN;
  }
  STEPPE_DEVICE void advance(Matrix matrix) {
    states_[matrix].advance(matrix == kQ ? kQueryStages : matrix == kK ? kKeyStages : kValueStages);
  }

  STEPPE_DEVICE unsigned stage_of(Matrix matrix) const {
    const unsigned queries = (base_ + kHeaderBytes - 1) & ~1023U;
    const unsigned keys = queries + kQueryStages * kQueryBytes;
    const int stage = states_[matrix].stage;
    if (matrix == kQ) return queries + stage * kQueryBytes;
    return matrix == kK ? keys + stage * kKeyBytes : keys + kKeyStages * kKeyBytes + stage * kValueBytes;
  }

  template <class Visit>
  STEPPE_DEVICE void for_each_work(Visit visit) const {
    for_each_attention_work<Traits, kTileM, kMaySplit>(args_.problem, args_.batch.work_items, visit);
  }

  STEPPE_DEVICE void produce(const TensorMap (&maps)[3], const AttentionWork& work) {
    int batch[kMaxAttentionBatchAxes] = {0, 0, work.batch};
    batch[0] = take_remainder(batch[2], args_.batch.extents[0]);
    batch[1] = take_remainder(batch[2], args_.batch.extents[1]);
    const auto fill = [&](Matrix matrix, int row, int flags = 0) {
      if (threadIdx.x == kConsumers) {
        const bool is_transposed = kTransposesValues && matrix == kV;
        const int bytes = matrix == kQ ? kQueryBytes : matrix == kK ? kKeyBytes : kValueBytes;
        const int panel_bytes = is_transposed ? bytes : (matrix == kQ ? kTileM : kTileN) * kPanelBytes;
        const int* steps = args_.batch.steps[matrix];
        mbarrier_wait(empty(matrix), states_[matrix].phase ^ 1);
        if (kDescribesKeys && matrix == kK) description() = {row, flags};
        mbarrier_arrive_expect_tx(full(matrix), bytes);
#pragma unroll
        for (int panel = 0; panel < bytes / panel_bytes; ++panel) {
          const int column = (matrix == kV ? work.value_column : 0) + panel * kPanelElements;
          tma_load_tile(stage_of(matrix) + panel * panel_bytes, maps[matrix],
                        {is_transposed ? row : column, is_transposed ? column : row, batch[0] * steps[0],
                         batch[1] * steps[1], batch[2] * steps[2]},
                        full(matrix));
        }
      }
      advance(matrix);
    };
    fill(kQ, work.query);
    KeyTiles<Traits, kTileM, kTileN> tiles(args_, work);
    KeyTile next = tiles.next();
    // The consumers take at least one tile. If the mask hides a whole split, they get zeros from past the last key.
    if (kMaySplit && Traits::kBlockSize > 0 && next.key >= work.end_key)
      next = {(args_.problem.keys + kTileN - 1) / kTileN * kTileN, kHiddenBlock};
    int previous_key = -1;
#pragma unroll 1
    do {
      const KeyTile tile = next;
      next = tiles.next();
      const int flags = tile.states | (next.key >= work.end_key ? kIsLast : 0) | column_slots_.stage << kSlotShift;
      with_columns(work, tile, [&] { fill(kK, tile.key, flags); });
      // A lone stage of values comes free only after the next keys are needed, so those go first.
      if (kValueStages > 1 || previous_key >= 0) fill(kV, kValueStages > 1 ? tile.key : previous_key);
      previous_key = tile.key;
    } while (next.key < work.end_key);
    if (kValueStages == 1) fill(kV, previous_key);
  }

  /// Once `fill_keys` has waited for its stage, the next slot of columns is free too.
  template <class FillKeys>
  STEPPE_DEVICE void with_columns(const AttentionWork& work, const KeyTile& tile, FillKeys fill_keys) {
    if constexpr (kStagesColumns) {
      const int lane = threadIdx.x % kWarpSize;
      const unsigned barrier = full(kK);
      Columns columns[kTileN / kWarpSize] = {};
      if (tile.needs_score_function()) {
#pragma unroll
        for (int i = 0; i < kTileN / kWarpSize; ++i) {
          const int key = min(tile.key + i * kWarpSize + lane, args_.problem.keys - 1);
          columns[i] = Traits::Score::fetch_columns(args_, work.batch, key);
        }
      }
      fill_keys();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kTileN / kWarpSize; ++i) columns_in(column_slots_.stage)[i * kWarpSize + lane] = columns[i];
      __syncwarp();
      if (lane == 0) mbarrier_arrive(barrier);
      column_slots_.advance(kColumnSlots);
    } else {
      fill_keys();
    }
  }

  static STEPPE_DEVICE void await_turn(int warpgroup) {
    if constexpr (kWarpgroups > 1) named_barrier_sync(1 + warpgroup, 8 * kWarpSize);
  }
  static STEPPE_DEVICE void pass_turn(int warpgroup) {
    if constexpr (kWarpgroups > 1)
      named_barrier_arrive(warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup, 8 * kWarpSize);
  }

  STEPPE_DEVICE void await(Matrix matrix) const { mbarrier_wait(full(matrix), states_[matrix].phase); }
  STEPPE_DEVICE void release(Matrix matrix) {
    if (threadIdx.x % kWarpSize == 0) mbarrier_arrive(empty(matrix));
    advance(matrix);
  }

  /// Waits for the tile after the one that starts at `previous_key`.
  STEPPE_DEVICE StagedKeys await_keys(const AttentionWork& work, int previous_key, int warpgroup) const {
    await(kK);
    if constexpr (kDescribesKeys) {
      const int2 words = description();
      const unsigned flags = warp_uniform(words.y);
      return {KeyTile{warp_uniform(words.x), flags}.row(warpgroup), static_cast<int>(flags >> kSlotShift),
              (flags & kIsLast) != 0};
    } else {
      const int key = previous_key + kTileN;
      return {{key, 0}, 0, key + kTileN >= work.end_key};
    }
  }

  template <int kCount>
  static STEPPE_DEVICE void fence(float (&accumulators)[1][kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) fence_accumulator(accumulators[0][i]);
  }

  STEPPE_DEVICE void multiply_keys(Scores& scores, int warpgroup) const {
    // The compiler would keep every descriptor of a lone stage in registers, and a head in tf32 has up to 128.
    const auto start_of = [](unsigned address) -> unsigned {
      return kTransposesValues ? warp_uniform(descriptor_start(address)) : descriptor_start(address);
    };
    const unsigned a = start_of(stage_of(kQ) + warpgroup * 64 * kPanelBytes);
    const unsigned b = start_of(stage_of(kK));
    const auto at = [](unsigned start, int rows, int step) {
      return matrix_descriptor<kPanelBytes>(start + (step / 4 * rows * kPanelBytes + step % 4 * kMmaKBytes) / 16,
                                            8 * kPanelBytes);
    };
    fence(scores);
    wgmma_fence();
    wgmma<Traits::kType, kTileN, /*kAccumulates=*/false>(scores[0], at(a, kTileM, 0), at(b, kTileN, 0));
#pragma unroll
    for (int step = 1; step < (Traits::kHeadSize + kMmaK - 1) / kMmaK; ++step)
      wgmma<Traits::kType, kTileN>(scores[0], at(a, kTileM, step), at(b, kTileN, step));
    wgmma_commit();
  }

  /// From column `kFirst` on, by the widest instructions that there are.
  template <int kFirst = 0>
  STEPPE_DEVICE void multiply_columns(Sums& sums, const unsigned (&weights)[4], unsigned start) const {
    constexpr int kLeft = kValueN - kFirst;
    constexpr int kN = kLeft >= 128 ? 128 : kLeft >= 64 ? 64 : kLeft;
    constexpr int kOffset = (kTransposesValues ? kFirst : kFirst / kPanelElements * kTileN) * kPanelBytes;
    wgmma_from_registers<Traits::kType, kN>(sums[0] + kFirst / 2, weights,
                                            matrix_descriptor<kPanelBytes>(start + kOffset / 16, 8 * kPanelBytes));
    if constexpr (kFirst + kN < kValueN) multiply_columns<kFirst + kN>(sums, weights, start);
  }

  STEPPE_DEVICE void multiply_values(Sums& sums, const Weights& weights) const {
    constexpr int kStepBytes = kTransposesValues ? kMmaKBytes : kMmaK * kPanelBytes;
    const unsigned start = descriptor_start(stage_of(kV), kTransposesValues ? 16 : kTileN * kPanelBytes);
    await(kV);
    fence(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileN / kMmaK; ++step)
      multiply_columns(sums, weights[step], start + step * kStepBytes / 16);
    wgmma_commit();
  }

  static STEPPE_DEVICE void narrow(Weights& weights, const Scores& scores) {
    using T = typename ElementOf<Traits::kType>::Type;
#pragma unroll
    for (int i = 0; i < kTileN / kMmaK * 4; ++i) {
      if constexpr (kTransposesValues) {
        weights[i / 4][i % 4] = before_truncation(__float_as_uint(scores[0][i / 4 * 4 + i % 2 * 2 + i % 4 / 2]));
      } else {
        weights[i / 4][i % 4] = pack<T, 2, float>({scores[0][2 * i], scores[0][2 * i + 1]}).words[0];
      }
    }
  }

  STEPPE_DEVICE void consume(const AttentionWork& work, int warp) {
    StagedKeys keys;
    const auto columns_of = [&](int place, int key) {
      return kStagesColumns ? columns_in(keys.column_slot)[place]
                            : Traits::Score::fetch_columns(args_, work.batch, key);
    };
    Softmax softmax(args_, work.batch, work.query + warp * 16 + threadIdx.x % kWarpSize / 4);
    Scores scores;
    Weights weights;
    await(kQ);
    keys = await_keys(work, work.first_key - kTileN, warp / 4);
    softmax.prefetch(keys.tile);
    multiply_keys(scores, warp / 4);
    wgmma_wait<0>();
    fence(scores);
    release(kK);
    softmax.update(scores, keys.tile, columns_of);
    narrow(weights, scores);
    Sums sums = {};
#pragma unroll 1
    while (!keys.is_last) {
      keys = await_keys(work, keys.tile.key, warp / 4);
      softmax.prefetch(keys.tile);
      await_turn(warp / 4);
      multiply_keys(scores, warp / 4);
      multiply_values(sums, weights);
      pass_turn(warp / 4);
      wgmma_wait<1>();
      fence(scores);
      release(kK);
      const bool must_rescale = softmax.update(scores, keys.tile, columns_of);
      fence(scores);
      wgmma_wait<0>();
      fence(sums);
      release(kV);
      if (must_rescale) softmax.rescale(sums);
      narrow(weights, scores);
    }
    release(kQ);
    multiply_values(sums, weights);
    wgmma_wait<0>();
    fence(sums);
    release(kV);
    softmax.template finish<kMaySplit>(sums, work.value_column);
  }

  const Arguments& args_;
  unsigned base_;
  PipelineState states_[3];
  PipelineState column_slots_;
};

}  // namespace steppe
