// The part of a tile that one consumer thread holds in its accumulators.
//
// The weights' packing gives each thread of a quad one vector of adjacent channels in each unit of four vectors.
#pragma once

#include "sm90_scheduler.cuh"

namespace steppe {

template <class Config>
class Sm90Fragment {
 public:
  static constexpr int kLanes = Config::kLanes;
  static constexpr int kUnits = Config::kTileN / (4 * kLanes);
  static constexpr int kRows = 2 * Config::kMmasM;

  template <class Scheduler>
  STEPPE_DEVICE Sm90Fragment(const Scheduler& scheduler, int tile, int warp) {
    const int lane = threadIdx.x % kWarpSize;
    const Sm90Work work = scheduler.work_at(tile);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int mma = warp / 4 * Config::kMmasM + i / 2;
      const int pixel = scheduler.pixel_of(work, mma * kWgmmaM + warp % 4 * 16 + i % 2 * 8 + lane / 4);
      pixels_[i] = scheduler.is_repeat(tile) ? -1 : pixel;
    }
    first_vector_ = work.n / kLanes + lane % 4;
  }

  /// An instruction's accumulators come in fours, for 8 columns: two adjacent columns of a row, then of the row 8
  /// below.
  static STEPPE_DEVICE typename Config::Sum& sum_at(typename Config::Accumulators& sums, int unit, int row, int lane) {
    const int four = unit * kLanes / 2 + lane / 2;
    return sums[row / 2][four * 4 + row % 2 * 2 + lane % 2];
  }

  // What lies outside the result loads from its first pixel or vector, and stores nothing.
  STEPPE_DEVICE bool has_row(int row) const { return pixels_[row] >= 0; }
  STEPPE_DEVICE bool has_unit(int unit, int n) const { return (first_vector_ + 4 * unit) * kLanes < n; }
  STEPPE_DEVICE int pixel(int row) const { return max(pixels_[row], 0); }
  STEPPE_DEVICE int vector(int unit, bool is_inside) const { return is_inside ? first_vector_ + 4 * unit : 0; }

 private:
  int pixels_[kRows];
  int first_vector_;
};

}  // namespace steppe
