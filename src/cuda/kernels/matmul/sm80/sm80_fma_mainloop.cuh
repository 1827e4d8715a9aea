// The main loop in exact float32: a ring of stages in shared memory, and plain multiply-adds.
#pragma once

#include "sm80_copy.cuh"

namespace steppe {

template <class Config, class Arguments, class LoaderA, class LoaderB>
class Sm80FmaMainloop {
 public:
  using Index = typename Arguments::Index;
  using Accumulators = typename Config::Accumulators;
  using Work = Sm80Work<Config, Index>;

  static STEPPE_DEVICE void run(const Arguments& args, const Work& work, Index rows, Accumulators& sums) {
    constexpr int kAhead = Config::kStages - 1;
    Sm80Copy<Config, Arguments, LoaderA, false> a(args, work, rows);
    Sm80Copy<Config, Arguments, LoaderB, true> b(args, work, args.problem.n);
    Index k = work.first_k;
#pragma unroll 1
    for (int filled = 0; filled < kAhead * kStageBytes; k += Config::kTileK, filled += kStageBytes) {
      const int stage = filled;
      a.fetch(k), b.fetch(k);
      a.copy(k, stage), b.copy(k, stage);
      cp_async_commit();
      a.store(k, stage), b.store(k, stage);
    }
    // Each iteration fills one stage, with zeros past the end, and multiplies the next, which is the oldest. The
    // compiler hoists most of the address arithmetic, and puts the rest between the products unless those are a loop.
    int filled = kAhead * kStageBytes;
#pragma unroll 1
    for (; k < work.end_k + kAhead * Config::kTileK; k += Config::kTileK) {
      const int stage = filled;
      filled = filled == kAhead * kStageBytes ? 0 : filled + kStageBytes;
      const char* oldest = shared_memory() + filled + work.slice * Config::kSliceBytes;
      a.fetch(k), b.fetch(k);
      cp_async_wait<kAhead - 1>();
      __syncthreads();
      if constexpr (!kIsTall) accumulate(sums, oldest, work, 0);
      a.copy(k, stage);
      if constexpr (!kIsTall) accumulate(sums, oldest, work, 2);
      b.copy(k, stage);
      cp_async_commit();
      if constexpr (kIsTall) accumulate(sums, oldest, work, 0);
      a.store(k, stage), b.store(k, stage);
    }
    cp_async_wait_all();
  }

 private:
  static constexpr int kMmasM = Config::kMmasM;
  static constexpr int kMmasN = Config::kMmasN;
  static constexpr int kStageBytes = Config::kStageBytes;
  static constexpr int kLineBytes = Sm80Tile::kNarrowSlice;
  /// Unrolled, a tall tile's multiply-adds would take so many registers that the compiler could not mind their banks.
  static constexpr bool kIsTall = kMmasM > 2;

  /// Over two of a slice's vectors along K from `first`, or a tall tile's four.
  static STEPPE_DEVICE void accumulate(Accumulators& sums, const char* slice, const Work& work, int first) {
#pragma unroll(kIsTall ? 1 : 2)
    for (int vector = first; vector < first + (kIsTall ? 4 : 2); ++vector)
      multiply_elements(sums, slice, work.warp_m, work.warp_n, vector);
  }

  /// Over one vector along K. A run of multiply-adds reuses its left operand, and reads the other two from different
  /// banks. A tall thread keeps its columns in registers while the rows pass, and a short one its rows.
  static STEPPE_DEVICE void multiply_elements(Accumulators& sums, const char* slice, int m, int n, int vector) {
    static_assert(kMmasN == 4 && Config::kSliceKBytes == kLineBytes);
    const unsigned lane = Config::accumulator_lane();
    Vector<float, 4> a[2 * kMmasM];
    Vector<float, 4> b[4][2];
    const char* rows = slice + m * kLineBytes + k_major_offset<kLineBytes>(lane / 4, vector);
    const char* columns = slice + n * 4 + n_major_offset<Config, LoaderB>(lane % 4 * 4, vector, 0);
    // The second four columns are 16 further on, but for the swizzle.
    const int apart = !LoaderB::kIsKMajor || vector < 2 ? 64 : -64;
    const auto read = [](const char* from) { return load<4, false>(reinterpret_cast<const float*>(from)); };
    const auto read_row = [&](int i) { a[i] = read(rows + i * 8 * kLineBytes); };
    const auto read_columns = [&](int k) {
      b[k][0] = read(columns + k * Config::kTileN * 4);
      b[k][1] = read(columns + k * Config::kTileN * 4 + apart);
    };
    constexpr int kKept = kIsTall ? 4 : 2 * kMmasM;
#pragma unroll
    for (int kept = 0; kept < kKept; ++kept) kIsTall ? read_columns(kept) : read_row(kept);
#pragma unroll
    for (int run = 0; run < 8 * kMmasM; ++run) {
      const int i = kIsTall ? run / kKept : run % kKept;
      const int k = kIsTall ? run % kKept : run / kKept;
      if (run % kKept == 0) kIsTall ? read_row(i) : read_columns(k);
#pragma unroll
      for (int column = 0; column < 8; ++column) {
        const int j = i % 2 == 0 || kIsTall ? column : 7 - column;
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(a[i][k], b[k][j / 4][j % 4], sum);
      }
    }
  }
};

}  // namespace steppe
