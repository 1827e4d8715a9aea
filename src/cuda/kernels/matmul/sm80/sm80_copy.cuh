// How the mma.sync kernel's operands get to shared memory, and where they lie there.
#pragma once

#include "sm80_config.cuh"

namespace steppe {

/// Where a vector lies in a K-major slice. The swizzle spreads ldmatrix's 8 lines over all banks:
///
///     lines 0, 1:  | 0 | 1 | 2 | 3 |        lines 4, 5:  | 2 | 3 | 0 | 1 |
///     lines 2, 3:  | 1 | 0 | 3 | 2 |        lines 6, 7:  | 3 | 2 | 1 | 0 |
STEPPE_DEVICE int k_major_offset(int line, int vector) {
  return line * Sm80Tile::kSliceKBytes + (vector ^ line / 2 % 4) * kVectorBytes;
}

/// Without tensor cores, B is N-major: [16, tile N] floats after A. With both operands K-major, half of the
/// multiply-adds would read two registers of one bank. The swizzle spreads the stores of a loader that runs along K.
template <class Config, class LoaderB>
STEPPE_DEVICE int n_major_offset(int n, int k_vector, int k_lane) {
  const int swizzled_n = n ^ (LoaderB::kIsKMajor ? k_vector * 8 : 0);
  return Config::kTileM * Sm80Tile::kSliceKBytes + ((k_vector * 4 + k_lane) * Config::kTileN + swizzled_n) * 4;
}

/// One stage's part of an operand, on its way from global to shared memory. A line is a row of A or a column of B.
///
/// `Loader` is generated. It loads a vector along K if `kIsKMajor`, and otherwise across lines. If `kUsesCpAsync`, the
/// vector lies in memory as shared memory needs it, and the loader gives its offset from `base` and whether it exists.
template <class Config, class Arguments, class Loader, bool kIsB>
class Sm80Copy {
 public:
  using Index = typename Arguments::Index;

  /// Issues the loads for the tile at `line` and `k`.
  STEPPE_DEVICE void start(const Arguments& args, int batch, Index line, Index k, char* stage) {
#pragma unroll
    for (int i = 0; i < kVectorsPerThread; ++i) {
      if constexpr (Loader::kUsesCpAsync) {
        Index source[] = {0, 1};
        evaluate<Loader>(args, batch, line_argument(line, i), k_argument(k, i), source);
        cp_async(stage + offset_of(line_of(i), k_of(i)), Loader::base(args) + source[0], source[1] != 0);
      } else {
        cells_[i] = Loader::fetch(args, batch, line_argument(line, i), k_argument(k, i));
      }
    }
  }

  /// Stores what passes through registers.
  STEPPE_DEVICE void finish(const Arguments& args, int batch, Index line, Index k, char* stage) const {
#pragma unroll
    for (int i = 0; i < (Loader::kUsesCpAsync ? 0 : kVectorsPerThread); ++i) {
      float values[kLanes] = {};
      Loader::finish(args, batch, line_argument(line, i), k_argument(k, i), {}, cells_[i], values);
      if (Loader::kOverflow >= 0 && overflows_float16(values)) report(args.control, Loader::kOverflow);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        if constexpr (Config::kType == OperandType::kTf32) values[j] = math::round_tf32(values[j]);
        const int across = Loader::kIsKMajor ? 0 : j;
        if constexpr (kTransposes) put(stage + offset_of(line_of(i) + across, k_of(i) + j - across), {values[j]});
      }
      if constexpr (!kTransposes) put(stage + offset_of(line_of(i), k_of(i)), values);
    }
  }

 private:
  static constexpr int kLanes = Config::kLanes;
  static constexpr int kLines = kIsB ? Config::kTileN : Config::kTileM;
  static constexpr int kVectorsK = Config::kTileK / kLanes;
  static constexpr int kSliceK = 4 * kLanes;
  static constexpr int kVectorsPerThread = kLines * kVectorsK / Config::kThreads;
  static constexpr bool kLiesKMajor = !kIsB || Config::kUsesTensorCores;
  static constexpr bool kTransposes = Loader::kIsKMajor != kLiesKMajor;

  /// Where a thread's vector `i` starts in the tile.
  static STEPPE_DEVICE int line_of(int i) {
    const int item = threadIdx.x + i * Config::kThreads;
    return Loader::kIsKMajor ? threadIdx.x / kVectorsK + i * (Config::kThreads / kVectorsK)
                             : item % (kLines / kLanes) * kLanes;
  }
  static STEPPE_DEVICE int k_of(int i) {
    return Loader::kIsKMajor ? threadIdx.x % kVectorsK * kLanes
                             : (threadIdx.x + i * Config::kThreads) / (kLines / kLanes);
  }

  /// The loader counts in vectors along the axis that it runs on.
  static STEPPE_DEVICE Index line_argument(Index first, int i) {
    return Loader::kIsKMajor ? first + line_of(i) : first / kLanes + line_of(i) / kLanes;
  }
  static STEPPE_DEVICE Index k_argument(Index first, int i) {
    return Loader::kIsKMajor ? first / kLanes + k_of(i) / kLanes : first + k_of(i);
  }

  /// B's line for column `n`. A thread holds 2 of each instruction's 8 columns, and this order makes all of its columns
  /// in a unit of `4 * kLanes` adjacent, so that the epilogue stores whole vectors.
  static STEPPE_DEVICE unsigned line_of_column(unsigned n) {
    const unsigned within_unit = n % (4 * kLanes);
    const unsigned thread = within_unit / kLanes;
    const unsigned instruction = within_unit % kLanes / 2;
    return n + (Config::kTileM - within_unit + instruction * Sm80Tile::kMmaN + thread * 2 + n % 2);
  }

  static STEPPE_DEVICE int offset_of(unsigned line, unsigned k) {
    const unsigned slice = k / kSliceK * Config::kSliceBytes;
    const unsigned vector = k / kLanes % 4;
    if constexpr (!kLiesKMajor) return slice + n_major_offset<Config, Loader>(line, vector, k % kLanes);
    return slice + k_major_offset(kIsB ? line_of_column(line) : line, vector) + k % kLanes * (kVectorBytes / kLanes);
  }

  template <int kCount>
  static STEPPE_DEVICE void put(char* to, const float (&values)[kCount]) {
    store(reinterpret_cast<typename Config::Element*>(to), values);
  }

  typename Loader::Cell cells_[kVectorsPerThread];
};

}  // namespace steppe
