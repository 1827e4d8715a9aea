// Split-K over a cluster. Each part of a tile has one owner, to which the other blocks send their partial sums through
// distributed shared memory. The owner adds them in a fixed order, and runs the epilogue.
#pragma once

#include "sm90_pipeline.cuh"

namespace steppe {

template <class Config>
class Sm90SplitK {
 public:
  static constexpr int kUnits = Config::kTileN / (4 * Config::kLanes);

  STEPPE_DEVICE Sm90SplitK(int log_splits, int split, int warp) : log_splits_(log_splits), split_(split), warp_(warp) {}

  STEPPE_DEVICE bool owns(int unit) const { return owner_of(unit) == split_; }

  /// An equal one that ptxas cannot see through. It would otherwise compute each unit's owner and addresses before the
  /// loop over tiles, and spill them.
  STEPPE_DEVICE Sm90SplitK opaque() const {
    return Config::kIsLarge ? Sm90SplitK(warp_uniform(log_splits_), split_, warp_uniform(warp_)) : *this;
  }

  /// One thread calls this, before the cluster's barrier.
  STEPPE_DEVICE void expect_parts(const Sm90Pipeline& pipeline) const {
    const int splits = 1 << log_splits_;
    const int owned = (kParts - split_ + splits - 1) >> log_splits_;
    mbarrier_arrive_expect_tx(pipeline.partial_sums_full(), owned * (splits - 1) * kPartBytes);
  }

  /// The partial sums lie as [owned part, sender, quad of accumulators, lane]: after B's stages, or over all the
  /// stages.
  STEPPE_DEVICE void reduce(typename Config::Accumulators& sums, const Sm90Problem& problem,
                            const Sm90Pipeline& pipeline) const {
    const int splits = 1 << log_splits_;
    const int lane = threadIdx.x % kWarpSize;
    unsigned partial_sums = pipeline.b + problem.stages_b * problem.steps_per_stage_b * Config::kStepBytesB;
    if constexpr (Config::kIsLarge) {
      mbarrier_arrive_in_peer_if(lane < splits, pipeline.stages_free(), lane);
      mbarrier_wait(pipeline.stages_free(), 0);
      partial_sums = pipeline.a;
    }
    partial_sums += lane * kVectorBytes;
    const auto place = [&](int unit, int sender) {
      return partial_sums + ((part_of(unit) & -splits) + sender) * kPartBytes;
    };
    bool owns_any = false;
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int owner = owner_of(unit);
      owns_any |= owner == split_;
      if (owner == split_) continue;
      const unsigned to = address_in_peer(place(unit, split_), owner);
      const unsigned full = address_in_peer(pipeline.partial_sums_full(), owner);
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        const Sum* part = quad_of(sums, unit, quad);
        store_to_peer(to + quad * kQuadBytes, as_float(part[0]), as_float(part[1]), as_float(part[2]),
                      as_float(part[3]), full);
      }
    }
    if (owns_any) mbarrier_wait(pipeline.partial_sums_full(), 0);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      if (!owns(unit)) continue;
#pragma unroll 1
      for (int other = 1; other < splits; ++other) {
        const char* from = shared_memory() + (place(unit, split_ ^ other) - pipeline.base);
#pragma unroll
        for (int quad = 0; quad < kQuads; ++quad) {
          const float4 part = *reinterpret_cast<const float4*>(from + quad * kQuadBytes);
          Sum* total = quad_of(sums, unit, quad);
          add_bits(total[0], part.x), add_bits(total[1], part.y), add_bits(total[2], part.z),
              add_bits(total[3], part.w);
        }
      }
    }
  }

 private:
  using Sum = typename Config::Sum;
  static constexpr int kParts = Config::kParts, kPartBytes = Config::kPartBytes;
  static constexpr int kQuadBytes = kWarpSize * kVectorBytes;
  static constexpr int kQuads = kPartBytes / kQuadBytes;

  static STEPPE_DEVICE Sum* quad_of(typename Config::Accumulators& sums, int unit, int quad) {
    constexpr int kOfMma = kQuads / Config::kMmasM;
    return sums[quad / kOfMma] + 4 * (unit * kOfMma + quad % kOfMma);
  }

  STEPPE_DEVICE int part_of(int unit) const { return kParts / kUnits * unit + warp_; }
  /// A large tile has no more splits than warps, and its owners rotate, so that every warp has some of the epilogue.
  STEPPE_DEVICE int owner_of(int unit) const {
    return (part_of(unit) + (Config::kIsLarge ? unit : 0)) & ((1 << log_splits_) - 1);
  }

  int log_splits_;
  int split_;
  int warp_;
};

}  // namespace steppe
