// An RMS norm or a layer norm that each block of a product computes for itself, which for a row or two is quicker than
// a launch.
#pragma once

#include "prelude.cuh"
#include "skinny_layout.cuh"

namespace steppe {

struct NoNorm {
  static constexpr bool kExists = false;
};

/// The stages give an octet of the first sum's terms, of the second's, and of the result. After that octet, their
/// `values` hold the sums so far. `kOverflow` is the failure to report if a result is too large for float16, or -1.
template <int kLength, int kSums, int kOverflow, class FirstTerms, class SecondTerms, class Result>
class SkinnyNorm {
 public:
  static constexpr bool kExists = true;

  /// It may come before `begin_kernel`.
  template <class Arguments>
  STEPPE_DEVICE void fetch_weights(const Arguments& args) {
    if constexpr (Result::kColumnsAreWeights) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) columns_[i] = Result::fetch_columns(args, 0, octet(i));
    }
  }

  /// Writes a row as operands, with zeros up to `padded_length`.
  template <class Element, class Arguments>
  STEPPE_DEVICE void write_row(const Arguments& args, int row, int padded_length, Element* to) {
    typename Result::Cell cells[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if constexpr (!Result::kColumnsAreWeights) columns_[i] = Result::fetch_columns(args, 0, octet(i));
      cells[i] = Result::fetch(args, 0, row, octet(i));
    }
    float values[kOctet + kSums];
    values[kOctet] = sum<FirstTerms>(args, row, row % 2 * kSums, values);
    if constexpr (kSums == 2) values[kOctet + 1] = sum<SecondTerms>(args, row, row % 2 * kSums + 1, values);
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      Result::finish(args, 0, row, octet(i), columns_[i], cells[i], values);
      constexpr int kLanes = kVectorBytes / sizeof(Element);
      const int first = (i * kSkinnyThreads + threadIdx.x) * kOctet;
#pragma unroll
      for (int done = 0; done < kOctet; done += kLanes) {
        float vector[kLanes];
#pragma unroll
        for (int j = 0; j < kLanes; ++j) vector[j] = first < kLength ? values[done + j] : 0.F;
        if (kOverflow >= 0 && overflows_float16(vector)) report(args.control, kOverflow);
        if (first < padded_length) store(to + first + done, vector);
      }
    }
  }

 private:
  static constexpr int kOwn = (kLength / kOctet + kSkinnyThreads - 1) / kSkinnyThreads;

  static STEPPE_DEVICE int octet(int i) {
    return min(i * kSkinnyThreads + static_cast<int>(threadIdx.x), kLength / kOctet - 1);
  }

  template <class Terms, class Arguments>
  static STEPPE_DEVICE float sum(const Arguments& args, int row, int slot, float (&values)[kOctet + kSums]) {
    static_assert(2 * kSums * kSkinnyWarps * sizeof(float) <= kSkinnyHeadBytes);
    float total = 0.F;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      evaluate<Terms>(args, 0, row, octet(i), values);
      const float own =
          ((values[0] + values[1]) + (values[2] + values[3])) + ((values[4] + values[5]) + (values[6] + values[7]));
      if ((i * kSkinnyThreads + threadIdx.x) * kOctet < kLength) total += own;
    }
#pragma unroll
    for (int lanes = 1; lanes < kWarpSize; lanes *= 2) total += __shfl_xor_sync(~0U, total, lanes);
    float* totals = reinterpret_cast<float*>(shared_memory()) + slot * kSkinnyWarps;
    if (threadIdx.x % kWarpSize == 0) totals[threadIdx.x / kWarpSize] = total;
    __syncthreads();
    const auto low = load<4, false>(totals);
    const auto high = load<4, false>(totals + 4);
    return ((low[0] + low[1]) + (low[2] + low[3])) + ((high[0] + high[1]) + (high[2] + high[3]));
  }

  typename Result::Columns columns_[kOwn];
};

}  // namespace steppe
