// softmax(f(q kᵀ)) v by TMA and wgmma, as FlashAttention-3 does it. Blocks are persistent. One warp loads, and each
// consumer warpgroup takes 64 queries past the keys. A tile's softmax runs under the product of the tile before with
// the values, and the warpgroups take turns at the tensor cores (ping-pong).
#pragma once

#include "online_softmax.cuh"
#include "sm90_attention_layout.cuh"
#include "sm90_stages.cuh"

namespace steppe {

template <class Traits, int... kTileMembers>
class Sm90Attention {
  using Arguments = typename Traits::Arguments;

 public:
  STEPPE_DEVICE explicit Sm90Attention(const Arguments& args)
      : args_(args), base_(warp_uniform(shared_address(shared_memory()))) {}

  /// The maps lie in the kernel's parameter.
  STEPPE_DEVICE void run(const TensorMap (&maps)[3]) {
    if (threadIdx.x - kConsumers < 3) prefetch_tensor_map(maps[threadIdx.x - kConsumers]);
    if (threadIdx.x < kBarriers) {
      mbarrier_init(base_ + 8 * threadIdx.x, threadIdx.x < kBarriers / 2 ? 1 : kConsumers / kWarpSize);
      fence_mbarrier_init();
    }
    __syncthreads();
    begin_kernel(args_.control);
    const int warp = warp_uniform(threadIdx.x / kWarpSize);
    if (warp >= kConsumers / kWarpSize) {
      setmaxnreg_dec<kProducerRegisters>();
      if (warp == kConsumers / kWarpSize) for_each_work([&](const AttentionWork& work) { produce(maps, work); });
    } else {
      setmaxnreg_inc<kConsumerRegisters>();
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
  static constexpr int kQueryStages = kTile.query_stages, kKeyStages = kTile.key_stages;
  static constexpr int kQueryBytes = kTile.query_bytes(Traits::kHeadSize),
                       kKeyBytes = kTile.key_bytes(Traits::kHeadSize);
  static constexpr int kValueBytes = kTile.value_bytes(Traits::kValueSize);
  static constexpr int kValueN = (value_slice_size(Traits::kValueSize) + 15) / 16 * 16;
  static constexpr int kBarriers = 2 * 3 * kMaxAttentionStages;
  /// In the word that tells the consumers which keys a stage has.
  static constexpr int kNeedsFunction = 1, kIsLast = 2;

  using Softmax = OnlineSoftmax<Traits, 1, kTileN>;
  using Scores = typename Softmax::Scores;
  using Weights = unsigned[kTileN / 16][4];
  using Sums = float[1][kValueN / 2];
  enum Matrix { kQ, kK, kV };

  STEPPE_DEVICE unsigned full(Matrix matrix) const {
    return base_ + 8 * (matrix * kMaxAttentionStages + states_[matrix].stage);
  }
  STEPPE_DEVICE unsigned empty(Matrix matrix) const { return full(matrix) + 8 * kBarriers / 2; }
  STEPPE_DEVICE int& key_word() const {
    return reinterpret_cast<int*>(shared_memory() + 8 * kBarriers)[states_[kK].stage];
  }
  STEPPE_DEVICE void advance(Matrix matrix) { states_[matrix].advance(matrix == kQ ? kQueryStages : kKeyStages); }

  STEPPE_DEVICE unsigned stage_of(Matrix matrix) const {
    const unsigned queries = (base_ + kAttentionHeaderBytes - 1) & ~1023U;
    const unsigned keys = queries + kQueryStages * kQueryBytes;
    const int stage = states_[matrix].stage;
    if (matrix == kQ) return queries + stage * kQueryBytes;
    return matrix == kK ? keys + stage * kKeyBytes : keys + kKeyStages * kKeyBytes + stage * kValueBytes;
  }

  /// Every second wave goes backwards, which evens out work that shrinks from item to item.
  template <class Visit>
  STEPPE_DEVICE void for_each_work(Visit visit) const {
#pragma unroll 1
    for (unsigned first = 0, place = blockIdx.x; first + place < args_.batch.work_items;
         first += gridDim.x, place = gridDim.x - 1 - place)
      visit(attention_work<Traits, kTileM>(args_.problem, first + place));
  }

  STEPPE_DEVICE void produce(const TensorMap (&maps)[3], const AttentionWork& work) {
    int batch[kMaxAttentionBatchAxes] = {0, 0, work.batch};
    batch[0] = take_remainder(batch[2], args_.batch.extents[0]);
    batch[1] = take_remainder(batch[2], args_.batch.extents[1]);
    const auto fill = [&](Matrix matrix, int row, int word = 0) {
      if (threadIdx.x == kConsumers) {
        const int bytes = matrix == kQ ? kQueryBytes : matrix == kK ? kKeyBytes : kValueBytes;
        const int panel_bytes = (matrix == kQ ? kTileM : kTileN) * kPanelBytes;
        const int* steps = args_.batch.steps[matrix];
        mbarrier_wait(empty(matrix), states_[matrix].phase ^ 1);
        if (Traits::kBlockSize > 0 && matrix == kK) key_word() = word;
        mbarrier_arrive_expect_tx(full(matrix), bytes);
#pragma unroll
        for (int panel = 0; panel < bytes / panel_bytes; ++panel) {
          const int column = (matrix == kV ? work.value_column : 0) + panel * kPanelElements;
          tma_load_tile(stage_of(matrix) + panel * panel_bytes, maps[matrix],
                        {column, row, batch[0] * steps[0], batch[1] * steps[1], batch[2] * steps[2]}, full(matrix));
        }
      }
      advance(matrix);
    };
    fill(kQ, work.query);
    KeyTiles<Traits, kTileM, kTileN> tiles(args_, work);
#pragma unroll 1
    for (KeyTile next = tiles.next(); next.key < args_.problem.keys;) {
      const KeyTile tile = next;
      next = tiles.next();
      fill(
          kK, tile.key,
          tile.key | (tile.needs_score_function ? kNeedsFunction : 0) | (next.key >= args_.problem.keys ? kIsLast : 0));
      fill(kV, tile.key);
    }
  }

  static STEPPE_DEVICE void await_turn(int warpgroup) { named_barrier_sync(1 + warpgroup, 8 * kWarpSize); }
  static STEPPE_DEVICE void pass_turn(int warpgroup) {
    named_barrier_arrive(warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup, 8 * kWarpSize);
  }

  STEPPE_DEVICE void await(Matrix matrix) const { mbarrier_wait(full(matrix), states_[matrix].phase); }
  STEPPE_DEVICE void release(Matrix matrix) {
    if (threadIdx.x % kWarpSize == 0) mbarrier_arrive(empty(matrix));
    advance(matrix);
  }

  /// Waits for the keys after `tile`, and returns whether they are the last.
  STEPPE_DEVICE bool await_keys(KeyTile& tile) const {
    await(kK);
    if constexpr (Traits::kBlockSize > 0) {
      const int word = warp_uniform(key_word());
      tile = {word & ~(kNeedsFunction | kIsLast), (word & kNeedsFunction) != 0};
      return (word & kIsLast) != 0;
    } else {
      tile.key += kTileN;
      return tile.key + kTileN >= args_.problem.keys;
    }
  }

  template <int kCount>
  static STEPPE_DEVICE void fence(float (&accumulators)[1][kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) fence_accumulator(accumulators[0][i]);
  }

  STEPPE_DEVICE void multiply_keys(Scores& scores, int warpgroup) const {
    const unsigned a = descriptor_start(stage_of(kQ) + warpgroup * 64 * kPanelBytes);
    const unsigned b = descriptor_start(stage_of(kK));
    const auto at = [](unsigned start, int rows, int step) {
      return matrix_descriptor<kPanelBytes>(start + (step / 4 * rows * kPanelBytes + step % 4 * kMmaKBytes) / 16,
                                            8 * kPanelBytes);
    };
    fence(scores);
    wgmma_fence();
    wgmma<Traits::kType, kTileN, /*kAccumulates=*/false>(scores[0], at(a, kTileM, 0), at(b, kTileN, 0));
#pragma unroll
    for (int step = 1; step < (Traits::kHeadSize + 15) / 16; ++step)
      wgmma<Traits::kType, kTileN>(scores[0], at(a, kTileM, step), at(b, kTileN, step));
    wgmma_commit();
  }

  /// From column `kFirst` on, by the widest instructions that there are.
  template <int kFirst = 0>
  STEPPE_DEVICE void multiply_columns(Sums& sums, const unsigned (&weights)[4], unsigned start) const {
    constexpr int kN = kValueN - kFirst >= 128 ? 128 : kValueN - kFirst >= 64 ? 64 : kValueN - kFirst;
    constexpr int kOffset = kFirst / kPanelElements * kTileN * kPanelBytes;
    wgmma_n_major<Traits::kType, kN>(sums[0] + kFirst / 2, weights,
                                     matrix_descriptor<kPanelBytes>(start + kOffset / 16, 8 * kPanelBytes));
    if constexpr (kFirst + kN < kValueN) multiply_columns<kFirst + kN>(sums, weights, start);
  }

  STEPPE_DEVICE void multiply_values(Sums& sums, const Weights& weights) const {
    const unsigned start = descriptor_start(stage_of(kV), kTileN * kPanelBytes);
    await(kV);
    fence(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kTileN / 16; ++step) multiply_columns(sums, weights[step], start + step * kPanelBytes);
    wgmma_commit();
  }

  static STEPPE_DEVICE void narrow(Weights& weights, const Scores& scores) {
    using T = typename ElementOf<Traits::kType>::Type;
#pragma unroll
    for (int i = 0; i < kTileN / 4; ++i)
      weights[i / 4][i % 4] = pack<T, 2, float>({scores[0][2 * i], scores[0][2 * i + 1]}).words[0];
  }

  STEPPE_DEVICE void consume(const AttentionWork& work, int warp) {
    const auto columns_of = [&](int /*place*/, int key) {
      return Traits::Score::fetch_columns(args_, work.batch, key);
    };
    Softmax softmax(args_, work.batch, work.query + warp * 16 + threadIdx.x % kWarpSize / 4);
    Scores scores;
    Weights weights;
    KeyTile tile{-kTileN, Traits::kHasScoreFunction};
    await(kQ);
    bool is_last = await_keys(tile);
    multiply_keys(scores, warp / 4);
    wgmma_wait<0>();
    fence(scores);
    release(kK);
    softmax.update(scores, tile, columns_of);
    narrow(weights, scores);
    Sums sums = {};
#pragma unroll 1
    while (!is_last) {
      is_last = await_keys(tile);
      await_turn(warp / 4);
      multiply_keys(scores, warp / 4);
      multiply_values(sums, weights);
      pass_turn(warp / 4);
      wgmma_wait<1>();
      fence(scores);
      release(kK);
      const bool must_rescale = softmax.update(scores, tile, columns_of);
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
    softmax.finish(sums, work.value_column);
  }

  const Arguments& args_;
  unsigned base_;
  PipelineState states_[3];
};

}  // namespace steppe
