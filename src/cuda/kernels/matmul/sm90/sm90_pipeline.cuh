// What the wgmma kernel's producers and consumers share: the variant's constants, the stages and their barriers.
#pragma once

#include "sm90_layout.cuh"
#include "sm90_stages.cuh"

namespace steppe {

template <OperandType kOperand, int kKBytes, auto... kTileMembers>
struct Sm90Config {
  static constexpr OperandType kType = kOperand;
  static constexpr int kElementBytes = sizeof(typename ElementOf<kOperand>::Type);

  static constexpr Sm90Tile kTile{kTileMembers...};
  /// The results in a vector.
  static constexpr int kLanes = result_lanes(kElementBytes, kTile.gives_codes);
  static constexpr int kTileM = kTile.tile_m(), kTileN = kTile.tile_n;
  static constexpr int kTileKBytes = kKBytes, kTileK = kKBytes / kElementBytes;
  static constexpr int kMmasM = kTile.mmas_m;
  static constexpr int kStepBytesB = kTileN * kTileKBytes;
  static constexpr int kConsumerThreads = kTile.consumer_threads();
  static constexpr int kConsumerRegisters = kTile.consumer_registers();
  static constexpr bool kReallocatesRegisters = kTile.reallocates_registers();
  static constexpr bool kAllowsSplitK = kTile.allows_split_k();
  static constexpr int kPartBytes = split_k_part_bytes(Sm90Tile{kTileMembers...}, kLanes),
                       kParts = split_k_parts(Sm90Tile{kTileMembers...}, kLanes);
  static constexpr bool kIsLarge = kTile.is_large();
  static constexpr bool kDefersEpilogue = kTile.defers_epilogue();
  static constexpr bool kPromotes = kTile.promotes;
  static constexpr int kSumRegisters = kTile.sum_registers();

  using Sum = SumOf<kOperand>;
  using Accumulators = Sum[kMmasM][kTileN / 2];
};

/// Addresses in shared memory. A stage has a "full" barrier, which TMA completes, and an "empty" one, at which each
/// consumer warp arrives. With multicast, those of both blocks arrive at each block's barriers for B.
class Sm90Pipeline {
 public:
  explicit STEPPE_DEVICE Sm90Pipeline(const Sm90Problem& problem)
      : base(warp_uniform(shared_address(shared_memory()))),
        a((base + kSm90HeaderBytes - 1) & ~(kSwizzleAlignment - 1U)),
        b(a + problem.stages_a * problem.stage_bytes_a) {}

  /// Every thread calls this, before a `__syncthreads`.
  STEPPE_DEVICE void initialise(int consumer_warps, bool multicasts, int splits) const {
    if (threadIdx.x >= kIgnored + kReleasingLanes) return;
    const bool counts_warps = threadIdx.x >= kEmptyA && threadIdx.x != kPartialSums;
    const int blocks = threadIdx.x == kStagesFree ? splits : multicasts && threadIdx.x >= kEmptyB ? 2 : 1;
    mbarrier_init(barrier(threadIdx.x), counts_warps ? consumer_warps * blocks : 1);
    fence_mbarrier_init();
  }

  STEPPE_DEVICE unsigned full_a(int stage) const { return barrier(kFullA + stage); }
  STEPPE_DEVICE unsigned full_b(int stage) const { return barrier(kFullB + stage); }
  STEPPE_DEVICE unsigned empty_a(int stage) const { return barrier(kEmptyA + stage); }
  STEPPE_DEVICE unsigned empty_b(int stage) const { return barrier(kEmptyB + stage); }
  STEPPE_DEVICE unsigned partial_sums_full() const { return barrier(kPartialSums); }
  /// Each consumer warp of the cluster arrives here when it has read its last stage.
  STEPPE_DEVICE unsigned stages_free() const { return barrier(kStagesFree); }

  /// Lane 0 of a consumer warp releases A's stages, lane 1 B's, and lane 2 B's in the other block. To release none they
  /// need no branch: each has a barrier that nothing waits for.
  static constexpr int kReleasingLanes = 3;
  STEPPE_DEVICE unsigned ignored(int lane) const { return barrier(kIgnored + lane); }
  STEPPE_DEVICE unsigned empty_for(int lane, int stage_a, int stage_b) const {
    return barrier(lane == 0 ? kEmptyA + stage_a : kEmptyB + stage_b);
  }
  STEPPE_DEVICE unsigned empty_b_for(int lane, int stage_b) const {
    return barrier(lane == 0 ? kIgnored : kEmptyB + stage_b);
  }

  unsigned base;
  unsigned a;
  unsigned b;

 private:
  static constexpr int kFullA = 0;
  static constexpr int kFullB = kFullA + kMaxStagesA;
  static constexpr int kEmptyA = kFullB + kMaxStagesB;
  static constexpr int kEmptyB = kEmptyA + kMaxStagesA;
  static constexpr int kPartialSums = kEmptyB + kMaxStagesB;
  static constexpr int kStagesFree = kPartialSums + 1;
  static constexpr int kIgnored = kStagesFree + 1;

  STEPPE_DEVICE unsigned barrier(int index) const { return base + 8 * index; }
};

}  // namespace steppe
