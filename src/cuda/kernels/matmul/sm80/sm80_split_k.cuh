// Split-K across blocks. Each split stores its sums, and a second launch adds them in the splits' order and runs the
// epilogue, so equal inputs give equal bits.
#pragma once

#include "prelude.cuh"
#include "sm80_layout.cuh"

namespace steppe {

/// `Sm80Problem::partial_sums`, in vectors of `kLanes`. There are few enough for 32-bit indices.
template <int kLanes>
class Sm80PartialSums {
 public:
  STEPPE_DEVICE Sm80PartialSums(const Sm80Problem& problem, int rows)
      : problem_(problem), rows_(rows), vectors_((static_cast<int>(problem.n) + kLanes - 1) / kLanes) {}

  STEPPE_DEVICE int vectors_of_row() const { return vectors_; }
  STEPPE_DEVICE int vectors_of_split() const { return problem_.batch * rows_ * vectors_; }

  /// Does nothing outside the result.
  template <class Sum>
  STEPPE_DEVICE void write(int split, int batch, int row, int vector, const Sum* values) const {
    float* to =
        problem_.partial_sums + (split * vectors_of_split() + (batch * rows_ + row) * vectors_ + vector) * kLanes;
#pragma unroll
    for (int j = 0; j < kLanes; j += 4) {
      store(to + j, {as_float(values[j]), as_float(values[j + 1]), as_float(values[j + 2]), as_float(values[j + 3])},
            (row < rows_) & (vector < vectors_));
    }
  }

  /// The totals of the vector at this place in row-major order.
  template <class Sum>
  STEPPE_DEVICE void add_up(int place, Sum (&totals)[kLanes]) const {
#pragma unroll 4
    for (int split = 0; split < problem_.splits; ++split) {
      const float* from = problem_.partial_sums + (split * vectors_of_split() + place) * kLanes;
#pragma unroll
      for (int j = 0; j < kLanes; j += 4) {
        const Vector<float, 4> part = load<4, false>(from + j);
#pragma unroll
        for (int lane = 0; lane < 4; ++lane) add_bits(totals[j + lane], part[lane]);
      }
    }
  }

 private:
  const Sm80Problem& problem_;
  int rows_;
  int vectors_;
};

/// A thread for each vector of the result.
template <int kLanes, class Extents, class Epilogue, class Sum = float, class Arguments>
STEPPE_DEVICE void sm80_sum_splits(const Arguments& args) {
  begin_kernel(args.control);
  const int rows = measure<Extents, 1>(args).values[0];
  const Sm80PartialSums<kLanes> partial(args.problem, rows);
  const int place = blockIdx.x * kSplitSumThreads + threadIdx.x;
  if (place < partial.vectors_of_split()) {
    Sum totals[kLanes] = {};
    partial.add_up(place, totals);
    const int row = place / partial.vectors_of_row();
    evaluate<Epilogue>(args, row / rows, row % rows, place % partial.vectors_of_row(), totals);
  }
  end_kernel(args.control);
}

}  // namespace steppe
