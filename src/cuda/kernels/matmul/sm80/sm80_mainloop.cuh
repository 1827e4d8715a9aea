// The mma.sync kernel's main loop: a ring of stages in shared memory, multiplied on tensor cores or in exact float32.
#pragma once

#include "sm80_copy.cuh"
#include "sm80_scheduler.cuh"

namespace steppe {

template <class Config, class Arguments, class LoaderA, class LoaderB>
class Sm80Mainloop {
 public:
  using Index = typename Arguments::Index;
  using Accumulators = typename Config::Accumulators;
  using Work = Sm80Work<Config, Index>;

  static STEPPE_DEVICE void run(const Arguments& args, const Work& work, Accumulators& sums) {
    constexpr int kAhead = Config::kStages - 1;
    Sm80Copy<Config, Arguments, LoaderA, false> a;
    Sm80Copy<Config, Arguments, LoaderB, true> b;
    const int batch = work.batch;
    Index k = 0;
#pragma unroll 1
    for (char* stage = shared_memory(); k < kAhead * Config::kTileK; k += Config::kTileK, stage += kStageBytes) {
      a.start(args, batch, work.m, k, stage), b.start(args, batch, work.n, k, stage);
      cp_async_commit();
      a.finish(args, batch, work.m, k, stage), b.finish(args, batch, work.n, k, stage);
    }
    // Each iteration fills one stage, with zeros past the end, and multiplies the next, which is the oldest. The
    // compiler hoists most of the address arithmetic, and puts the rest between the products unless those are a loop.
    int filled = kAhead * kStageBytes;
#pragma unroll 1
    for (; k < static_cast<Index>(args.problem.k) + kAhead * Config::kTileK; k += Config::kTileK) {
      char* stage = shared_memory() + filled;
      filled = filled == kAhead * kStageBytes ? 0 : filled + kStageBytes;
      const char* oldest = shared_memory() + filled + work.slice * Config::kSliceBytes;
      if constexpr (!LoaderA::kUsesCpAsync) a.start(args, batch, work.m, k, stage);
      if constexpr (!LoaderB::kUsesCpAsync) b.start(args, batch, work.n, k, stage);
      cp_async_wait<kAhead - 1>();
      __syncthreads();
      if constexpr (!kIsTall) accumulate(sums, oldest, work, 0);
      if constexpr (LoaderA::kUsesCpAsync) a.start(args, batch, work.m, k, stage);
      if constexpr (!kIsTall) accumulate(sums, oldest, work, 2);
      if constexpr (LoaderB::kUsesCpAsync) b.start(args, batch, work.n, k, stage);
      cp_async_commit();
      if constexpr (kIsTall) accumulate(sums, oldest, work, 0);
      a.finish(args, batch, work.m, k, stage), b.finish(args, batch, work.n, k, stage);
    }
    cp_async_wait_all();
  }

 private:
  static constexpr int kMmasM = Config::kMmasM;
  static constexpr int kMmasN = Config::kMmasN;
  static constexpr int kStageBytes = Config::kStageBytes;
  static constexpr int kLineBytes = Sm80Tile::kSliceKBytes;
  /// Unrolled, a tall tile's multiply-adds would take so many registers that the compiler could not mind their banks.
  static constexpr bool kIsTall = !Config::kUsesTensorCores && kMmasM > 2;

  /// Over two of a slice's vectors along K from `first`, or a tall tile's four.
  static STEPPE_DEVICE void accumulate(Accumulators& sums, const char* slice, const Work& work, int first) {
    if constexpr (Config::kUsesTensorCores) {
      multiply_fragments(sums, slice + work.warp_m * kLineBytes, slice + (Config::kTileM + work.warp_n) * kLineBytes,
                         first);
    } else {
#pragma unroll(kIsTall ? 1 : 2)
      for (int vector = first; vector < first + (kIsTall ? 4 : 2); ++vector)
        multiply_elements(sums, slice, work.warp_m, work.warp_n, vector);
    }
  }

  /// The tensor cores truncate to tf32. Adding half a step makes that round to the nearest, and keeps a NaN.
  static STEPPE_DEVICE unsigned plus_half_a_step(unsigned word) {
    return __float_as_uint(fmaf(__uint_as_float(word & 0xff800000), 0x1p-11F, __uint_as_float(word)));
  }

  template <class Loader>
  static STEPPE_DEVICE void load_fragments(unsigned (&words)[4], const char* from) {
    ldmatrix(words, from);
#pragma unroll
    for (int i = 0; i < (Loader::kNeedsRounding ? 4 : 0); ++i) words[i] = plus_half_a_step(words[i]);
  }

  /// Over two vectors along K. One ldmatrix takes 16 lines: an instruction's rows, or two instructions' columns.
  static STEPPE_DEVICE void multiply_fragments(Accumulators& sums, const char* rows, const char* columns, int first) {
    const unsigned lane = Config::accumulator_lane();
    unsigned b[kMmasN / 2][4];
#pragma unroll
    for (int j = 0; j < kMmasN / 2; ++j) {
      load_fragments<LoaderB>(
          b[j], columns + j * 16 * kLineBytes + k_major_offset(lane / 16 * 8 + lane % 8, first + lane / 8 % 2));
    }
#pragma unroll
    for (int i = 0; i < kMmasM; ++i) {
      unsigned a[4];
      load_fragments<LoaderA>(a, rows + i * 16 * kLineBytes + k_major_offset(lane % 16, first + lane / 16));
#pragma unroll
      for (int j = 0; j < kMmasN; ++j)
        mma_sync<Config::kType>(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  /// Over one vector along K. A run of multiply-adds reuses its left operand, and reads the other two from different
  /// banks. A tall thread keeps its columns in registers while the rows pass, and a short one its rows.
  static STEPPE_DEVICE void multiply_elements(Accumulators& sums, const char* slice, int m, int n, int vector) {
    static_assert(kMmasN == 4);
    const unsigned lane = Config::accumulator_lane();
    Vector<float, 4> a[2 * kMmasM];
    Vector<float, 4> b[4][2];
    const char* rows = slice + m * kLineBytes + k_major_offset(lane / 4, vector);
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
