// How the mma.sync kernel's operands get to shared memory, and where they lie there.
#pragma once

#include "sm80_mn_major.cuh"
#include "sm80_scheduler.cuh"

namespace steppe {

/// Where a vector lies in a K-major slice. The swizzle spreads ldmatrix's 8 lines over all banks. In a wide slice it is
/// an exclusive or with the line's number, and in a narrow one:
///
///     lines 0, 1:  | 0 | 1 | 2 | 3 |        lines 4, 5:  | 2 | 3 | 0 | 1 |
///     lines 2, 3:  | 1 | 0 | 3 | 2 |        lines 6, 7:  | 3 | 2 | 1 | 0 |
template <int kLineBytes>
STEPPE_DEVICE int k_major_offset(unsigned line, unsigned vector) {
  return line * kLineBytes + (vector ^ line % 8 / (Sm80Tile::kWideSlice / kLineBytes)) * kVectorBytes;
}

/// Without tensor cores, B is N-major: [16, tile N] floats after A. With both operands K-major, half of the
/// multiply-adds would read two registers of one bank. The swizzle spreads the stores of a loader that runs along K.
template <class Config, class LoaderB>
STEPPE_DEVICE int n_major_offset(int n, int k_vector, int k_lane) {
  const int swizzled_n = n ^ (LoaderB::kIsKMajor ? k_vector * 8 : 0);
  return Config::kTileM * Config::kSliceKBytes + ((k_vector * 4 + k_lane) * Config::kTileN + swizzled_n) * 4;
}

template <bool kCondition, class IfTrue, class IfFalse>
STEPPE_DEVICE auto either() {
  if constexpr (kCondition) {
    return IfTrue{};
  } else {
    return IfFalse{};
  }
}

/// One stage's part of an operand, on its way from global to shared memory. A line is a row of A or a column of B. It
/// goes either by `copy`, or through registers by `fetch` and `store`; the functions of the other way do nothing.
///
/// `Loader` is generated. It loads a vector along K if `kIsKMajor`, and otherwise across lines. If `kIsCopied`, the
/// vector lies in memory as shared memory needs it, and the loader gives three values: its offset from `base`, whether
/// it exists, and a term of the offset that all lines share.
template <class Config, class Arguments, class Loader, bool kIsB>
class Sm80Copy {
 public:
  using Index = typename Arguments::Index;

  /// The operand has `lines`.
  STEPPE_DEVICE Sm80Copy(const Arguments& args, const Sm80Work<Config, Index>& work, Index lines)
      : args_(args),
        batch_(work.batch),
        first_line_(kIsB ? work.n : work.m),
        last_line_(lines - 1),
        end_k_(work.end_k) {}

  /// Starts one of `parts` of the copy of the tile at `k`, to the stage at that offset.
  STEPPE_DEVICE void copy(Index k, int stage, int part = 0, int parts = 1) const {
#pragma unroll
    for (int i = 0; i < (Loader::kUsesCpAsync ? kVectorsPerThread : 0); ++i) {
      if (i * parts / kVectorsPerThread != part) continue;
      if constexpr (Loader::kUsesCpAsync) {
        const auto [from, exists] = locate(k, i);
        cp_async(shared_memory() + stage + first_offset(), distance_of(i), from, exists);
      }
    }
  }

  STEPPE_DEVICE void fetch(Index k) {
#pragma unroll
    for (int i = 0; i < (Loader::kUsesCpAsync ? 0 : kVectorsPerThread); ++i) {
      if constexpr (Loader::kIsCopied) {
        const auto [from, exists] = locate(k, i);
        vectors_[i] = load<kLanes, false>(from, exists);
      } else {
        cells_[i] = Loader::fetch(args_, batch_, line_argument(i), k_argument(k, i));
      }
    }
  }

  STEPPE_DEVICE void store(Index k, int stage) const {
#pragma unroll
    for (int i = 0; i < (Loader::kUsesCpAsync ? 0 : kVectorsPerThread); ++i) {
      if constexpr (Loader::kIsCopied) {
        const unsigned* words = vectors_[i].words;
        *reinterpret_cast<uint4*>(place_of_vector(stage, i)) = uint4{words[0], words[1], words[2], words[3]};
      } else {
        compute_and_store(k, i, stage);
      }
    }
  }

 private:
  using Element = decltype(either<kIsB, typename ElementOf<Config::kType>::Weight, typename Config::Element>());
  /// As generated code computes it.
  using Value = decltype(Vector<Element, 1>{}[0]);
  using Natural = typename Unsigned<Index>::Type;
  static constexpr int kLanes = Config::kLanes, kResultLanes = Config::kResultLanes;
  static constexpr int kLineBytes = Config::kSliceKBytes;
  static constexpr int kLines = kIsB ? Config::kTileN : Config::kTileM;
  static constexpr int kVectorsK = Config::kTileK / kLanes;
  static constexpr int kSliceVectors = kLineBytes / kVectorBytes;
  static constexpr int kVectorsPerThread = kLines * kVectorsK / Config::kThreads;
  /// Between a thread's vectors, if they run along K.
  static constexpr int kLineStep = Config::kThreads / kVectorsK;
  using MnMajor = Sm80MnMajor<Config, kIsB>;
  static constexpr bool kLiesMnMajor = kIsMnMajor<Config, Loader>;
  static constexpr bool kLiesKMajor = !kLiesMnMajor && (!kIsB || Config::kUsesTensorCores);
  /// The threads that take one row of an MN-major block, and the rows from one of a thread's vectors to the next.
  static constexpr int kRowThreads = MnMajor::kBlockLines / kLanes, kRowStep = Config::kThreads / kRowThreads;
  static constexpr bool kTransposes = Loader::kIsKMajor != kLiesKMajor;
  /// A thread holds 2 of each instruction's 8 columns. B's columns are permuted so that all of its columns in a unit
  /// of `4 * kResultLanes` are adjacent, and the epilogue stores whole vectors.
  static constexpr bool kIsPermuted = kIsB && kLiesKMajor;
  static_assert(kVectorsPerThread * Config::kThreads == kLines * kVectorsK && kLineStep % 8 == 0);

  struct Source {
    const Element* from;
    bool exists;
  };

  static STEPPE_DEVICE unsigned line_of_column(unsigned n) {
    const unsigned within_unit = n % (4 * kResultLanes);
    return n - within_unit + within_unit % kResultLanes / 2 * Sm80Tile::kMmaN + within_unit / kResultLanes * 2 + n % 2;
  }
  static STEPPE_DEVICE unsigned column_of_line(unsigned line) {
    const unsigned within_unit = line % (4 * kResultLanes);
    return line - within_unit + line % Sm80Tile::kMmaN / 2 * kResultLanes + within_unit / Sm80Tile::kMmaN * 2 +
           line % 2;
  }

  /// Where a thread's vector `i` starts in the tile. Unless they transpose, threads follow the order of shared memory,
  /// so that their vectors lie at constant distances there.
  static STEPPE_DEVICE unsigned line_of(int i) {
    if constexpr (kLiesMnMajor) {
      const unsigned block = threadIdx.x / kRowThreads / Config::kTileK + i * kRowStep / Config::kTileK;
      return block * MnMajor::kBlockLines + threadIdx.x % kRowThreads * kLanes;
    }
    if constexpr (!Loader::kIsKMajor) return (threadIdx.x + i * Config::kThreads) % (kLines / kLanes) * kLanes;
    const unsigned first = threadIdx.x / kVectorsK;
    // The permutation moves bits, and these two terms have none in common.
    static_assert((kLineStep & (kLineStep - 1)) == 0);
    return kIsPermuted ? column_of_line(first) + column_of_line(i * kLineStep) : first + i * kLineStep;
  }
  static STEPPE_DEVICE unsigned k_of(int i) {
    if constexpr (kLiesMnMajor) return threadIdx.x / kRowThreads % Config::kTileK + i * kRowStep % Config::kTileK;
    return Loader::kIsKMajor ? threadIdx.x % kVectorsK * kLanes
                             : (threadIdx.x + i * Config::kThreads) / (kLines / kLanes);
  }

  /// The loader counts in vectors along the axis that it runs on. One that runs along K repeats the last line past the
  /// end, which spares the loop a guard for each vector: those sums are never stored.
  STEPPE_DEVICE Index line_argument(int i) const {
    const auto line = static_cast<Index>(line_of(i));
    return Loader::kIsKMajor ? min(first_line_ + line, last_line_) : first_line_ / kLanes + line / kLanes;
  }
  /// The stages after a split's last are never multiplied. They come from past the end of K, which reads nothing.
  STEPPE_DEVICE Index k_argument(Index k, int i) const {
    const Index first = k < end_k_ ? k : static_cast<Index>(args_.problem.k);
    return Loader::kIsKMajor ? static_cast<Natural>(first) / kLanes + k_of(i) / kLanes : first + k_of(i);
  }

  STEPPE_DEVICE Source locate(Index k, int i) const {
    Index source[] = {0, 1, 0};
    evaluate<Loader>(args_, batch_, line_argument(i), k_argument(k, i), source);
    return {Loader::base(args_) + (static_cast<Natural>(source[0]) + opaque<Natural>(source[2])), source[1] != 0};
  }

  /// Of the element at `k` on a line of shared memory.
  static STEPPE_DEVICE int offset_of(unsigned line, unsigned k) {
    const unsigned slice = k / (kSliceVectors * kLanes) * Config::kSliceBytes;
    const unsigned vector = k / kLanes % kSliceVectors;
    if constexpr (kLiesMnMajor) return slice + MnMajor::offset_of(line, k % (kSliceVectors * kLanes));
    if constexpr (!kLiesKMajor) return slice + n_major_offset<Config, Loader>(line, vector, k % kLanes);
    return slice + (kIsB ? Config::kTileM * kLineBytes : 0) + k_major_offset<kLineBytes>(line, vector) +
           k % kLanes * sizeof(Element);
  }

  /// With tensor cores, a thread's vectors lie at constant distances from its first.
  static STEPPE_DEVICE int first_offset() {
    if constexpr (kLiesMnMajor) return offset_of(line_of(0), k_of(0));
    return kLiesKMajor ? offset_of(threadIdx.x / kVectorsK, k_of(0)) : 0;
  }
  static STEPPE_DEVICE int distance_of(int i) {
    if constexpr (kLiesMnMajor) {
      const int rows = i * kRowStep;
      return offset_of(rows / Config::kTileK * MnMajor::kBlockLines, rows % Config::kTileK) - offset_of(0, 0);
    }
    return kLiesKMajor ? i * kLineStep * kLineBytes : offset_of(line_of(i), k_of(i));
  }
  static STEPPE_DEVICE char* place_of_vector(int stage, int i) {
    return shared_memory() + opaque(stage + first_offset()) + distance_of(i);
  }

  STEPPE_DEVICE void compute_and_store(Index k, int i, int stage) const {
    Value values[kLanes] = {};
    Loader::finish(args_, batch_, line_argument(i), k_argument(k, i), {}, cells_[i], values);
    if constexpr (Loader::kOverflow >= 0) {
      if (overflows_float16(values)) report(args_.control, Loader::kOverflow);
    }
#pragma unroll
    for (int j = 0; j < kLanes; ++j) {
      if constexpr (Config::kType == OperandType::kTf32) values[j] = math::round_tf32(values[j]);
      const int across = Loader::kIsKMajor ? 0 : j;
      const unsigned line = kIsPermuted ? line_of_column(line_of(i) + across) : line_of(i) + across;
      if constexpr (kTransposes) put(shared_memory() + stage + offset_of(line, k_of(i) + j - across), {values[j]});
    }
    if constexpr (!kTransposes) put(place_of_vector(stage, i), values);
  }

  template <int kCount>
  static STEPPE_DEVICE void put(char* to, const Value (&values)[kCount]) {
    steppe::store(reinterpret_cast<Element*>(to), values);
  }

  const Arguments& args_;
  int batch_;
  Index first_line_;
  Index last_line_;
  Index end_k_;
  typename Loader::Cell cells_[kVectorsPerThread];
  Vector<Element, kLanes> vectors_[kVectorsPerThread];
};

}  // namespace steppe
