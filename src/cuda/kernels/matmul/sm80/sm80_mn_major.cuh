// An operand of 16 or 32 bits whose lines lie side by side in memory, as both do in xᵀ x, and as B does in a product of
// row-major tensors. It keeps that order in shared memory, so it moves in whole vectors too.
//
//     the operand in a slice:  | block 0 | block 1 | ...
//     a block:                 [slice K, 128 bytes of lines], or 64 bytes if the tile has no whole number of those
#pragma once

#include "sm80_config.cuh"

namespace steppe {

/// Whether this loader's operand is MN-major in shared memory.
template <class Config, class Loader>
constexpr bool kIsMnMajor = !Loader::kIsKMajor && Config::kUsesTensorCores && sizeof(typename Config::Element) > 1;

template <class Config, bool kIsB>
class Sm80MnMajor {
  static constexpr int kElementBytes = sizeof(typename Config::Element);
  static constexpr int kLines = kIsB ? Config::kTileN : Config::kTileM;
  static constexpr int kRowBytes = kLines * kElementBytes % 128 == 0 ? 128 : 64;
  static constexpr int kSliceK = Config::kSliceKBytes / kElementBytes;

 public:
  static constexpr int kBlockLines = kRowBytes / kElementBytes;

  /// Of an element, from the start of its slice. The swizzle spreads one load over all banks: 8 rows of one vector for
  /// ldmatrix, or 4 rows of two vectors in tf32.
  static STEPPE_DEVICE int offset_of(unsigned line, unsigned k) {
    const unsigned swizzle = kElementBytes == 4 ? k % 4 * 2 : k % 8 / (128 / kRowBytes);
    return (kIsB ? Config::kTileM * Config::kSliceKBytes : 0) + (line / kBlockLines * kSliceK + k) * kRowBytes +
           (line % kBlockLines * kElementBytes ^ swizzle * kVectorBytes);
  }

  /// The 16 lines from `first`, for one step along K: an instruction's rows, or two instructions' columns.
  static STEPPE_DEVICE void load_fragment(unsigned (&words)[4], const char* slice, unsigned first, int step) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const char* start = slice + step * (kMmaKBytes / kElementBytes) * kRowBytes;
    if constexpr (kElementBytes == 2) {
      const unsigned odd = lane / 8 % 2 * 8, high = lane / 16 * 8;
      ldmatrix_trans(words, start + offset_of(first + (kIsB ? high : odd), lane % 8 + (kIsB ? odd : high)));
    } else {
      // ldmatrix cannot transpose words. Of B, the first instruction takes the even columns and the second the odd.
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto at = [&](unsigned line) { return start + offset_of(first + line, lane % 4) + half * 4 * kRowBytes; };
        if constexpr (kIsB) {
          const uint2 pair = *reinterpret_cast<const uint2*>(at(lane / 4 * 2));
          words[half] = pair.x, words[2 + half] = pair.y;
        } else {
          words[2 * half] = *reinterpret_cast<const unsigned*>(at(lane / 4));
          words[2 * half + 1] = *reinterpret_cast<const unsigned*>(at(lane / 4 + 8));
        }
      }
    }
  }

  /// Gives each thread the adjacent columns that the epilogue expects. A K-major B gets them by the order of its lines.
  static STEPPE_DEVICE void gather_columns(typename Config::Accumulators& sums) {
    constexpr int kUnitMmas = Config::kResultLanes / 2;
#pragma unroll
    for (int item = 0; item < Config::kMmasM * Config::kMmasN; item += kUnitMmas) {
      auto* unit = &sums[item / Config::kMmasN][item % Config::kMmasN];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kElementBytes == 2) {
          // The four threads of a quad transpose their pairs of columns.
          exchange(unit[0][i], unit[1][i], 1), exchange(unit[2][i], unit[3][i], 1);
          exchange(unit[0][i], unit[2][i], 2), exchange(unit[1][i], unit[3][i], 2);
        } else if (i % 2 == 0) {
          const float odd = unit[1][i];
          unit[1][i] = unit[0][i + 1], unit[0][i + 1] = odd;
        }
      }
    }
  }

 private:
  /// Swaps `second` of the lower of two lanes with `first` of the upper.
  static STEPPE_DEVICE void exchange(float& first, float& second, int distance) {
    const bool is_upper = (threadIdx.x & distance) != 0;
    const float received = __shfl_xor_sync(~0U, is_upper ? first : second, distance);
    first = is_upper ? received : first;
    second = is_upper ? second : received;
  }
};

}  // namespace steppe
