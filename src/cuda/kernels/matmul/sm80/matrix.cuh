// Matrix products on any chip: by mma.sync, or in exact float32. Generated code loads both operands, so they may be any
// views, as a convolution's windows are.
#pragma once

#include "prelude.cuh"

namespace steppe {

enum class Multiplier { kFloat32, kTf32, kFloat16 };

/// The block's warps form a grid over rows, columns and depth. A warp has `kFragments` times 16 rows and `kOctets`
/// times 8 columns. The operands pass through a ring of `kStages` steps in shared memory.
///
/// `Left` and `Right` load a vector along the depth or, if `kAcross`, along the rows or columns. If `kIsCopied`, the
/// vector lies in memory as shared memory needs it: they give its offset from `base`, and whether it exists.
template <Multiplier kMultiplier, int kRowWarps, int kColumnWarps, int kDepthWarps, int kFragments, int kOctets,
          int kStages, class Arguments, class Extents, class Left, class Right, class Epilogue>
class Matrix {
 public:
  static STEPPE_DEVICE void run(const Arguments& args) {
    const MatrixProblem& p = args.problem;
    int batch = blockIdx.x;
    const Index first_column = static_cast<Index>(take_remainder(batch, p.column_tiles)) * kColumns;
    const Index first_row = static_cast<Index>(take_remainder(batch, p.row_tiles)) * kRows;
    const int warp = threadIdx.x / 32;
    const int row = warp % kRowWarps * kFragments * 16;
    const int column = warp / kRowWarps % kColumnWarps * kOctets * 8;
    const int slice = warp / (kRowWarps * kColumnWarps);

    Sums sums = {};
    Operand<Left, kRows, false> a;
    Operand<Right, kColumns, true> b;
    begin_kernel(args.control);
    const Index rows = measure<Extents, 1>(args).values[0];
    if (Extents::kIsCounted && first_row >= rows) return end_kernel(args.control);
    Index depth = 0;
#pragma unroll 1
    for (char* stage = shared_memory(); depth < (kStages - 1) * kDepth; depth += kDepth, stage += kStageBytes) {
      a.start(args, batch, first_row, depth, stage), b.start(args, batch, first_column, depth, stage);
      commit_copies();
      a.land(args, batch, first_row, depth, stage), b.land(args, batch, first_column, depth, stage);
    }
    // Each turn fills one stage, with zeros past the end, and multiplies the next, which is the oldest. The compiler
    // hoists most of the address arithmetic, and puts the rest between the products unless those are a loop.
    int filled = (kStages - 1) * kStageBytes;
#pragma unroll 1
    for (; depth < static_cast<Index>(p.depth) + (kStages - 1) * kDepth; depth += kDepth) {
      char* stage = shared_memory() + filled;
      filled = filled == (kStages - 1) * kStageBytes ? 0 : filled + kStageBytes;
      const char* oldest = shared_memory() + filled + slice * kSliceBytes;
      if constexpr (!Left::kIsCopied) a.start(args, batch, first_row, depth, stage);
      if constexpr (!Right::kIsCopied) b.start(args, batch, first_column, depth, stage);
      wait_for_commits<kStages - 2>();
      __syncthreads();
      if constexpr (!kIsTall) accumulate(sums, oldest, row, column, 0);
      if constexpr (Left::kIsCopied) a.start(args, batch, first_row, depth, stage);
      if constexpr (!kIsTall) accumulate(sums, oldest, row, column, 2);
      if constexpr (Right::kIsCopied) b.start(args, batch, first_column, depth, stage);
      commit_copies();
      if constexpr (kIsTall) accumulate(sums, oldest, row, column, 0);
      a.land(args, batch, first_row, depth, stage), b.land(args, batch, first_column, depth, stage);
    }
    wait_for_copies();
    if constexpr (kDepthWarps > 1) join_slices(sums, slice);
    if (slice == 0) finish(args, sums, batch, rows, first_row + row, first_column + column);
    end_kernel(args.control);
  }

 private:
  using Index = typename Arguments::Index;
  using Sums = float[kFragments][kOctets][4];
  static constexpr bool kIsHalf = kMultiplier == Multiplier::kFloat16;
  static constexpr bool kUsesCores = kMultiplier != Multiplier::kFloat32;
  /// Unrolled, a tall tile's multiply-adds would take so many registers that the compiler could not mind their banks.
  static constexpr bool kIsTall = !kUsesCores && kFragments > 2;
  static constexpr int kLanes = kIsHalf ? 8 : 4;
  static constexpr int kThreads = 32 * kRowWarps * kColumnWarps * kDepthWarps;
  static constexpr int kRows = kRowWarps * kFragments * 16;
  static constexpr int kColumns = kColumnWarps * kOctets * 8;
  static constexpr int kVectors = 4 * kDepthWarps;
  static constexpr int kDepth = kVectors * kLanes;
  /// A slice has 64 bytes of each row and then of each column. A spare line puts the next slice on other banks.
  static constexpr int kSliceBytes = (kRows + kColumns + (kDepthWarps > 1 ? 1 : 0)) * 64;
  static constexpr int kStageBytes = kSliceBytes * kDepthWarps;

  /// Where a vector lies in its slice. The swizzle spreads 8 lines over all banks.
  static STEPPE_DEVICE int place_of(int line, int vector) { return line * 64 + (vector ^ line / 2 % 4) * 16; }

  /// Where an element of the right operand lies in its slice if there are no tensor cores: beside the next column's.
  /// With both operands' vectors along the depth, half of the multiply-adds would read two registers of one bank. The
  /// swizzle spreads the stores of a loader that runs along the depth.
  static STEPPE_DEVICE int place_across(int column, int vector, int element) {
    return kRows * 64 + ((vector * 4 + element) * kColumns + (column ^ (Right::kAcross ? 0 : vector * 8))) * 4;
  }

  /// One step's part of an operand, on its way from global to shared memory. For the tensor cores, the right one's
  /// lines take the order that leaves each thread with `kLanes` adjacent columns.
  template <class Loader, int kLines, bool kIsRight>
  struct Operand {
    static constexpr int kCount = kLines * kVectors / kThreads;
    static constexpr bool kLiesAcross = kIsRight && !kUsesCores;
    /// Whether the loader's vectors must be taken apart.
    static constexpr bool kTurns = Loader::kAcross != kLiesAcross;
    typename Loader::Cell cells[kCount];

    static STEPPE_DEVICE int line_of(int i) {
      const int item = threadIdx.x + i * kThreads;
      return Loader::kAcross ? item % (kLines / kLanes) * kLanes : threadIdx.x / kVectors + i * (kThreads / kVectors);
    }
    static STEPPE_DEVICE int depth_of(int i) {
      return Loader::kAcross ? (threadIdx.x + i * kThreads) / (kLines / kLanes) : threadIdx.x % kVectors * kLanes;
    }
    static STEPPE_DEVICE int byte_of(unsigned line, unsigned depth) {
      if constexpr (kLiesAcross) return depth / 16 * kSliceBytes + place_across(line, depth / 4 % 4, depth % 4);
      const unsigned within = line % (4 * kLanes);
      if (kIsRight) line += kRows - within + within % kLanes / 2 * 8 + within / kLanes * 2 + line % 2;
      return depth / (4 * kLanes) * kSliceBytes + place_of(line, depth / kLanes % 4) + depth % kLanes * (16 / kLanes);
    }
    static STEPPE_DEVICE Index line_argument(Index first, int i) {
      return Loader::kAcross ? first / kLanes + line_of(i) / kLanes : first + line_of(i);
    }
    static STEPPE_DEVICE Index depth_argument(Index first, int i) {
      return Loader::kAcross ? first + depth_of(i) : first / kLanes + depth_of(i) / kLanes;
    }

    STEPPE_DEVICE void start(const Arguments& args, int batch, Index line, Index depth, char* stage) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if constexpr (Loader::kIsCopied) {
          Index place[] = {0, 1};
          evaluate<Loader>(args, batch, line_argument(line, i), depth_argument(depth, i), place);
          copy_async(stage + byte_of(line_of(i), depth_of(i)), Loader::base(args) + place[0], place[1] != 0);
        } else {
          cells[i] = Loader::fetch(args, batch, line_argument(line, i), depth_argument(depth, i));
        }
      }
    }

    STEPPE_DEVICE void land(const Arguments& args, int batch, Index line, Index depth, char* stage) const {
#pragma unroll
      for (int i = 0; i < (Loader::kIsCopied ? 0 : kCount); ++i) {
        float values[kLanes] = {};
        Loader::finish(args, batch, line_argument(line, i), depth_argument(depth, i), {}, cells[i], values);
        if (Loader::kOverflow >= 0 && overflows_float16(values)) report(args.control, Loader::kOverflow);
#pragma unroll
        for (int j = 0; j < kLanes; ++j) {
          if constexpr (kMultiplier == Multiplier::kTf32) values[j] = math::round_tf32(values[j]);
          const int across = Loader::kAcross ? j : 0;
          if constexpr (kTurns) put(stage + byte_of(line_of(i) + across, depth_of(i) + j - across), {values[j]});
        }
        if constexpr (!kTurns) put(stage + byte_of(line_of(i), depth_of(i)), values);
      }
    }
  };

  template <int kCount>
  static STEPPE_DEVICE void put(char* to, const float (&values)[kCount]) {
    if constexpr (kIsHalf) {
      store(reinterpret_cast<Float16*>(to), values);
    } else {
      store(reinterpret_cast<float*>(to), values);
    }
  }

  /// The tensor cores truncate to tf32. Adding half a step makes that round to the nearest, and keeps a NaN.
  static STEPPE_DEVICE unsigned plus_half_a_step(unsigned word) {
    return __float_as_uint(fmaf(__uint_as_float(word & 0xff800000), 0x1p-11F, __uint_as_float(word)));
  }

  template <class Loader>
  static STEPPE_DEVICE void load_fragments(unsigned (&words)[4], const char* from) {
    load_matrices(words, from);
#pragma unroll
    for (int i = 0; i < (Loader::kNeedsRounding ? 4 : 0); ++i) words[i] = plus_half_a_step(words[i]);
  }

  /// Which sums of its warp a thread holds: the quotient by 4 gives their rows, and the remainder their columns.
  /// Shared memory serves 16-byte loads in half the time if each lane reads what the one 1 or 2 away does. So without
  /// tensor cores, which fix the seats, four neighbours hold two rows by two columns.
  static STEPPE_DEVICE unsigned seat() {
    const unsigned lane = threadIdx.x % 32;
    return kUsesCores ? lane : lane / 8 * 8 + lane % 2 * 4 + lane / 2 % 4;
  }

  /// Over two vectors of the depth from `first`, or a tall tile's four. `row` and `column` are the warp's first.
  static STEPPE_DEVICE void accumulate(Sums& sums, const char* slice, int row, int column, int first) {
    if constexpr (kUsesCores) {
      multiply_fragments(sums, slice, row, kRows + column, first);
    } else {
#pragma unroll(kIsTall ? 1 : 2)
      for (int vector = first; vector < first + (kIsTall ? 4 : 2); ++vector)
        multiply_elements(sums, slice, row, column, vector);
    }
  }

  /// Over two vectors of the depth. `row` and `column` are lines of the slice.
  static STEPPE_DEVICE void multiply_fragments(Sums& sums, const char* slice, int row, int column, int first) {
    const unsigned lane = seat();
    const char* left = slice + row * 64;
    const char* right = slice + column * 64;
    unsigned b[kOctets / 2][4];
#pragma unroll
    for (int j = 0; j < kOctets / 2; ++j)
      load_fragments<Right>(b[j], right + j * 1024 + place_of(lane / 16 * 8 + lane % 8, first + lane / 8 % 2));
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      unsigned a[4];
      load_fragments<Left>(a, left + i * 1024 + place_of(lane % 16, first + lane / 16));
#pragma unroll
      for (int j = 0; j < kOctets; ++j) multiply<kIsHalf>(sums[i][j], a, b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
    }
  }

  /// Over one vector of the depth. A run of multiply-adds reuses its left operand, and reads the other two from
  /// different banks. A tall thread keeps its columns in registers while the rows pass, and a short one its rows.
  static STEPPE_DEVICE void multiply_elements(Sums& sums, const char* slice, int row, int column, int vector) {
    static_assert(kOctets == 4);
    const unsigned lane = seat();
    Vector<float, 4> a[2 * kFragments];
    Vector<float, 4> b[4][2];
    const char* rows = slice + row * 64 + place_of(lane / 4, vector);
    const char* columns = slice + column * 4 + place_across(lane % 4 * 4, vector, 0);
    // The second four columns are 16 further on, but for the swizzle.
    const int apart = Right::kAcross || vector < 2 ? 64 : -64;
    const auto read = [](const char* from) { return load<4, false>(reinterpret_cast<const float*>(from)); };
    const auto read_row = [&](int i) { a[i] = read(rows + i * 512); };
    const auto read_columns = [&](int k) {
      b[k][0] = read(columns + k * kColumns * 4);
      b[k][1] = read(columns + k * kColumns * 4 + apart);
    };
    constexpr int kKept = kIsTall ? 4 : 2 * kFragments;
#pragma unroll
    for (int kept = 0; kept < kKept; ++kept) kIsTall ? read_columns(kept) : read_row(kept);
#pragma unroll
    for (int run = 0; run < 8 * kFragments; ++run) {
      const int i = kIsTall ? run / kKept : run % kKept;
      const int k = kIsTall ? run % kKept : run / kKept;
      if (run % kKept == 0) kIsTall ? read_row(i) : read_columns(k);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int j = i % 2 == 0 || kIsTall ? n : 7 - n;
        float& sum = sums[i / 2][j / 2][i % 2 * 2 + j % 2];
        sum = fmaf(a[i][k], b[k][j / 4][j % 4], sum);
      }
    }
  }

  /// Leaves the total in the warps of the first slice.
  static STEPPE_DEVICE void join_slices(Sums& sums, int slice) {
    constexpr int kSliceThreads = kThreads / kDepthWarps;
    constexpr int kParts = kFragments * kOctets;
    static_assert((kDepthWarps - 1) * kParts * kSliceThreads * 16 <= kStages * kStageBytes);
    float4* parts = reinterpret_cast<float4*>(shared_memory()) + threadIdx.x % kSliceThreads;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const float* own = sums[i / kOctets][i % kOctets];
      if (slice > 0) parts[((slice - 1) * kParts + i) * kSliceThreads] = float4{own[0], own[1], own[2], own[3]};
    }
    __syncthreads();
#pragma unroll 1
    for (int other = 0; slice == 0 && other < kDepthWarps - 1; ++other) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const float4 part = parts[(other * kParts + i) * kSliceThreads];
        float* own = sums[i / kOctets][i % kOctets];
        own[0] += part.x, own[1] += part.y, own[2] += part.z, own[3] += part.w;
      }
    }
  }

  static STEPPE_DEVICE void finish(const Arguments& args, const Sums& sums, int batch, Index rows, Index first_row,
                                   Index first_column) {
    const int lane = seat();
#pragma unroll
    for (int unit = 0; unit < 2 * kOctets / kLanes; ++unit) {
      const Index vector = first_column / kLanes + 4 * unit + lane % 4;
      if (vector * kLanes >= static_cast<Index>(args.problem.columns)) continue;
      const auto columns = Epilogue::fetch_columns(args, batch, vector);
      typename Epilogue::Cell cells[2 * kFragments];
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i)
        cells[i] = Epilogue::fetch(args, batch, min(first_row + 8 * i + lane / 4, rows - 1), vector);
#pragma unroll
      for (int i = 0; i < 2 * kFragments; ++i) {
        const Index row = first_row + 8 * i + lane / 4;
        float values[kLanes];
#pragma unroll
        for (int j = 0; j < kLanes; ++j) values[j] = sums[i / 2][unit * kLanes / 2 + j / 2][i % 2 * 2 + j % 2];
        if (row < rows) Epilogue::finish(args, batch, row, vector, columns, cells[i], values);
      }
    }
  }
};

}  // namespace steppe
