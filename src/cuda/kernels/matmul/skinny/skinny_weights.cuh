// How a warp brings its panels of a weight to shared memory, and makes operands of them there.
#pragma once

#include "prelude.cuh"
#include "skinny_layout.cuh"

namespace steppe {

/// `Config` is generated: see routine.cpp.
template <class Config>
class SkinnyWeights {
 public:
  using Element = typename ElementOf<Config::kType>::Type;
  using Scale = typename Config::Scale;
  static constexpr SkinnyFormat kFormat{Config::kStorage, sizeof(Element), Config::kBits,
                                        sizeof(Scale) * (Config::kHasZeroPoints ? 2 : 1), Config::kBlocksPerStep};
  static constexpr int kWeightBytes = kFormat.weight_bytes(), kScaleBytes = kFormat.all_scale_bytes();
  /// A quad holds four octets at a time, so a step has one or two rounds.
  static constexpr int kRounds = kFormat.step_k() / (4 * kOctet);
  static constexpr int kOctetWords = kOctet * sizeof(Element) / 4;
  using Octet = unsigned[kOctetWords];

  /// Starts copying `count` steps of `kPanels` panels, from step `first` on. A panel past the last repeats that one.
  template <int kPanels>
  static STEPPE_DEVICE void copy(const SkinnyProblem& p, const SkinnyWeight& weight, int panel, int first, int count,
                                 char* to) {
    if constexpr (Config::kStorage == SkinnyStorage::kCodes) {
      constexpr int kLanes = kWarpSize / kPanels;
      const unsigned own = lane() / kLanes;
      copy_codes<kLanes>(p, weight, min(panel + own, (weight.n - 1U) / kPanelColumns), first, count,
                         to + own * p.panel_bytes);
    } else {
      static_assert(kPanels == 1);
      copy_floats(p, weight, panel, first, count, to);
    }
  }

  /// The thread's octet for one round of a step, from where that step's weights and scales lie.
  static STEPPE_DEVICE void read(const char* weights, const char* scales, int round, int zero_point, Octet& octet) {
    if constexpr (Config::kStorage == SkinnyStorage::kCodes) {
      constexpr int kWords = kOctet / kCodesPerWord, kCount = Config::kHasZeroPoints ? 2 : 1;
      const auto codes =
          load<kWords, false>(reinterpret_cast<const unsigned*>(weights) + (round * kWarpSize + lane()) * kWords);
      const unsigned block = (4 * round + lane() % 4) * kOctet * Config::kBlocksPerStep / kQuantizedStepK;
      const auto scale =
          load<kCount, false>(reinterpret_cast<const Scale*>(scales) + (block * kPanelColumns + lane() / 4) * kCount);
      dequantize(codes.words, scale, zero_point, octet);
    } else {
#pragma unroll
      for (int done = 0; done < kOctetWords; done += 4) {
        const int vector = kRounds == 2 ? 4 * round + lane() % 4 : lane() % 4 * 2 + done / 4;
        const char* from = weights + lane() / 4 * kFloatStepBytes + swizzled(vector, lane() / 4);
        const auto words = load<4, false>(reinterpret_cast<const unsigned*>(from));
#pragma unroll
        for (int j = 0; j < 4; ++j) octet[done + j] = words.words[j];
      }
    }
  }

 private:
  static constexpr int kCodesPerWord = Config::kBits == 0 ? 1 : 32 / Config::kBits;

  static STEPPE_DEVICE unsigned lane() { return threadIdx.x % kWarpSize; }

  /// Where a vector lies in its column's step, so that two columns are read from different banks.
  static STEPPE_DEVICE int swizzled(int vector, int column) {
    return (vector ^ column % 2 * (kRounds == 2 ? 4 : 1)) * kVectorBytes;
  }

  /// Eight lanes take one whole line of a column.
  static STEPPE_DEVICE void copy_floats(const SkinnyProblem& p, const SkinnyWeight& weight, int panel, int first,
                                        int count, char* to) {
    constexpr int kLanes = kVectorBytes / sizeof(Element);
    constexpr bool kIsWgmma = Config::kStorage == SkinnyStorage::kWgmma;
    const int vector = lane() % 8;
    const long long step_bytes = kIsWgmma ? weight.pitch : kFloatStepBytes;
    const char* from[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const unsigned column = min(panel * kPanelColumns + 4 * i + lane() / 8, weight.n - 1U);
      const unsigned place =
          column / (4 * kLanes) * (4 * kLanes) + column % kLanes / 2 * 8 + column / kLanes % 4 * 2 + column % 2;
      from[i] = weight.data + static_cast<long long>(first) * step_bytes +
                (kIsWgmma ? static_cast<long long>(place) * kFloatStepBytes + (vector ^ place % 8) * kVectorBytes
                          : static_cast<long long>(column) * weight.pitch + vector * kVectorBytes);
    }
    to += lane() / 8 * kFloatStepBytes + swizzled(vector, lane() / 8);
#pragma unroll 2
    for (int step = 0; step < count; ++step, to += kWeightBytes) {
      const bool exists = kIsWgmma || ((first + step) * 8 + vector) * kLanes < p.k;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        cp_async(to + 4 * i * kFloatStepBytes, exists ? from[i] : weight.data, exists);
        from[i] += step_bytes;
      }
    }
  }

  /// `kLanes` neighbours take the panel.
  template <int kLanes>
  static STEPPE_DEVICE void copy_codes(const SkinnyProblem& p, const SkinnyWeight& weight, int panel, int first,
                                       int count, char* to) {
    const unsigned own = lane() % kLanes * kVectorBytes;
    const char* codes = weight.data + (static_cast<long long>(panel) * p.steps + first) * kWeightBytes;
#pragma unroll 1
    for (unsigned at = own; at < count * kWeightBytes; at += kLanes * kVectorBytes) cp_async(to + at, codes + at, true);
    const char* scales = weight.scales + panel * weight.pitch;
    to += p.depth * kWeightBytes;
#pragma unroll 1
    for (unsigned at = own; at < count * kScaleBytes; at += kLanes * kVectorBytes) {
      const int block = divide_natural(static_cast<int>(first + at / kScaleBytes), p.steps_per_block);
      cp_async(to + at, scales + (block * kScaleBytes + at % kScaleBytes), true);
    }
  }

  /// Each half of a word has every other code, so that one mask takes a pair of neighbours.
  template <int kCount>
  static STEPPE_DEVICE void dequantize(const unsigned* codes, const Vector<Scale, kCount>& scale, int zero_point,
                                       Octet& octet) {
    constexpr unsigned kMask = (1U << Config::kBits) - 1;
    if constexpr (math::kSame<Element, Float16> && math::kSame<Scale, Float16> && Config::kHasIntegerZeroPoints) {
      // A code in the low bits of 1,024 adds itself to that number, and so does one four bits higher to 64. The
      // difference from the zero point is then exact, and its product rounds as the file's does.
      constexpr unsigned kOnes = 0x3c003c00, kMinusZeros = 0x80008000, k1024 = 0x64006400, k64 = 0x54005400;
      const float zero = Config::kHasZeroPoints ? scale[kCount - 1] : static_cast<float>(zero_point);
      const unsigned biases[] = {to_float16_pair(-1024.F - zero, -1024.F - zero),
                                 to_float16_pair(-64.F - zero, -64.F - zero)};
      const unsigned factors = (scale.words[0] & 0xffff) * 0x10001;
#pragma unroll
      for (int pair = 0; pair < kOctetWords; ++pair) {
        const int shift = pair % (kCodesPerWord / 2) * Config::kBits;
        const int high = shift % 8 / 4;
        const unsigned word = codes[2 * pair / kCodesPerWord] >> shift / 8 * 8;
        const unsigned biased = and_or(word, kMask * 0x10001 << 4 * high, high ? k64 : k1024);
        octet[pair] = fma_float16_pairs(fma_float16_pairs(biased, kOnes, biases[high]), factors, kMinusZeros);
      }
    } else {
      // The same with the powers of two up to 2 ^ 23, in float32.
      float factor = scale[0];
      if constexpr (Config::kType == OperandType::kTf32)
        factor = __uint_as_float(before_truncation(__float_as_uint(factor)));
      const float offset = -factor * (Config::kHasZeroPoints ? scale[kCount - 1] : static_cast<float>(zero_point));
      float values[kOctet];
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        const int shift = i % kCodesPerWord / 2 * Config::kBits;
        const unsigned power = (127U + 23 - shift) << 23;
        const unsigned biased = and_or(codes[i / kCodesPerWord] >> i % 2 * 16, kMask << shift, power);
        values[i] = fmaf(__uint_as_float(biased) - __uint_as_float(power), factor, offset);
      }
      const auto packed = pack<Element>(values);
#pragma unroll
      for (int i = 0; i < kOctetWords; ++i) octet[i] = packed.words[i];
    }
  }
};

}  // namespace steppe
