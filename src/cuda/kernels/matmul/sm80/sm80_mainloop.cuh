// The main loop on tensor cores. It has two pipelines: stages go from global to shared memory several iterations
// ahead, and fragments go from there to registers one step ahead. A step is one instruction's depth.
//
//     step                 0           1           2           3
//     fills a free stage   A, B        A, B        A, B        | barrier
//     loads fragments for  step 1      step 2      step 3      | step 0 of the next stage
//     multiplies           step 0      step 1      step 2      | step 3
//
// A warp thus comes out of the barrier with products to issue, and waits for no load.
#pragma once

#include "sm80_copy.cuh"

namespace steppe {

template <class Config, class Arguments, class LoaderA, class LoaderB>
class Sm80Mainloop {
 public:
  using Index = typename Arguments::Index;
  using Accumulators = typename Config::Accumulators;
  using Work = Sm80Work<Config, Index>;

  static STEPPE_DEVICE void run(const Arguments& args, const Work& work, Index rows, Accumulators& sums) {
    Sm80Copy<Config, Arguments, LoaderA, false> a(args, work, rows);
    Sm80Copy<Config, Arguments, LoaderB, true> b(args, work, args.problem.n);
    Index k = work.first_k;
#pragma unroll 1
    for (int filled = 0;; k += kTileK, filled += kStageBytes) {
      a.fetch(k), b.fetch(k);
      if (filled == kAhead * kStageBytes) break;
      a.copy(k, filled), b.copy(k, filled);
      cp_async_commit();
      a.store(k, filled), b.store(k, filled);
    }
    cp_async_wait<kAhead - 1>();
    __syncthreads();

    const unsigned lane = threadIdx.x % kWarpSize;
    const int slice = work.slice * Config::kSliceBytes;
    const Fragments<LoaderA, false> of_a{slice, work.warp_m,
                                         slice + k_major_offset<kLineBytes>(work.warp_m + lane % 16, lane / 16)};
    const Fragments<LoaderB, true> of_b{
        slice, work.warp_n,
        slice + k_major_offset<kLineBytes>(Config::kTileM + work.warp_n + lane / 16 * 8 + lane % 8, lane / 8 % 2)};
    unsigned rows_of_a[kMmasM][4];
    unsigned columns_of_b[2][kMmasN / 2][4];
#pragma unroll
    for (int j = 0; j < kMmasN / 2; ++j) of_b.load(columns_of_b[0][j], 0, 0, j);
#pragma unroll
    for (int i = 0; i < kMmasM; ++i) of_a.load(rows_of_a[i], 0, 0, i);

    int oldest = 0;
    int vacant = kAhead * kStageBytes;
#pragma unroll 1
    for (const Index end = work.end_k + kAhead * kTileK; k < end;) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step == kSteps - 1) {
          a.store(k, vacant), b.store(k, vacant);
          cp_async_commit();
          cp_async_wait<kAhead - 1>();
          __syncthreads();
          vacant = oldest;
          oldest = oldest == kAhead * kStageBytes ? 0 : oldest + kStageBytes;
          k += kTileK;
          a.fetch(k), b.fetch(k);
        }
        const int next = (step + 1) % kSteps;
#pragma unroll
        for (int j = 0; j < kMmasN / 2; ++j) of_b.load(columns_of_b[next % 2][j], oldest, next, j);
#pragma unroll
        for (int i = 0; i < kMmasM; ++i) {
          multiply_row(sums[i], rows_of_a[i], columns_of_b[step % 2], i % 2 == 1);
          of_a.load(rows_of_a[i], oldest, next, i);
        }
        if (step < kCopyingSteps) a.copy(k, vacant, step, kCopyingSteps), b.copy(k, vacant, step, kCopyingSteps);
      }
    }
    cp_async_wait_all();
    if constexpr (kIsMnMajor<Config, LoaderB>) Sm80MnMajor<Config, true>::gather_columns(sums);
  }

 private:
  static constexpr int kMmasM = Config::kMmasM;
  static constexpr int kMmasN = Config::kMmasN;
  static constexpr int kTileK = Config::kTileK;
  static constexpr int kStageBytes = Config::kStageBytes;
  static constexpr int kLineBytes = Config::kSliceKBytes;
  static constexpr int kSteps = kLineBytes / kMmaKBytes;
  static constexpr int kAhead = Config::kStages - 1;
  /// Copies are spread among the products, unless the coming barrier waits for them.
  static constexpr int kCopyingSteps = kAhead > 1 ? kSteps - 1 : 1;

  /// The tensor cores truncate to tf32. Adding half a step makes that round to the nearest, and keeps a NaN.
  static STEPPE_DEVICE unsigned plus_half_a_step(unsigned word) {
    return __float_as_uint(fmaf(__uint_as_float(word & 0xff800000), 0x1p-11F, __uint_as_float(word)));
  }

  /// A warp's part of one operand.
  template <class Loader, bool kIsB>
  struct Fragments {
    /// The offset of the warp's slice in a stage, and its first line there.
    int slice;
    int first_line;
    /// If K-major, the lane's offset in a stage for the first step. Under the swizzle, a later step's differs from it
    /// by an exclusive or.
    int own;

    /// A group is 16 lines: an instruction's rows, or two instructions' columns.
    STEPPE_DEVICE void load(unsigned (&words)[4], int stage, int step, int group) const {
      if constexpr (kIsMnMajor<Config, Loader>) {
        Sm80MnMajor<Config, kIsB>::load_fragment(words, shared_memory() + stage + slice, first_line + group * 16, step);
      } else {
        ldmatrix(words, shared_memory() + stage + (own ^ step * kMmaKBytes) + group * 16 * kLineBytes);
      }
#pragma unroll
      for (int i = 0; i < (Loader::kNeedsRounding ? 4 : 0); ++i) words[i] = plus_half_a_step(words[i]);
    }
  };

  /// Every other row runs backwards, so that each instruction shares an operand with the one before.
  template <class Row>
  static STEPPE_DEVICE void multiply_row(Row& sums, const unsigned (&a)[4], const unsigned (&b)[kMmasN / 2][4],
                                         bool runs_backwards) {
#pragma unroll
    for (int column = 0; column < kMmasN; ++column) {
      const int j = runs_backwards ? kMmasN - 1 - column : column;
      mma_sync<Config::kType, Config::kPromotes>(sums[j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }
};

}  // namespace steppe
