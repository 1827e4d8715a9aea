// Both operands are widened to 16 bits, a block at a time. vpmaddwd then adds pairs of terms in 32 bits.
#include "cpu/byte_matmul.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "cpu/team.h"

namespace steppe::cpu {

#ifdef __x86_64__
namespace {

/// A tile's sums take twelve of the sixteen registers.
constexpr int kTileM = 6;
constexpr int kTileN = 16;
/// A block of the weight is one cache line wide. Widened, it takes 32 KB.
constexpr int kBlockN = 64;
constexpr int kBlockK = 256;
/// The rows that share the cost of widening a block.
constexpr std::int64_t kMostBlockM = 192;

/// Part of a row-major matrix.
template <class T>
struct Submatrix {
  T* data = nullptr;
  std::int64_t stride = 0;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  T* row(std::int64_t index) const { return data + index * stride; }
  Submatrix part(std::int64_t top, std::int64_t left, std::int64_t most_rows, std::int64_t most_columns) const {
    return {row(top) + left, stride, std::min(most_rows, rows - top), std::min(most_columns, columns - left)};
  }
};

/// Up to `kBlockN` columns of one matrix of the weight.
Submatrix<const std::int8_t> plain_panel(const MatrixCall& call, const MatrixBatch& all, std::int64_t matrix,
                                         std::int64_t left) {
  const Submatrix whole{reinterpret_cast<const std::int8_t*>(call.weight), all.columns, all.count * all.depth,
                        all.columns};
  return whole.part(matrix * all.depth, left, all.depth, kBlockN);
}

/// Some rows of the input. Elements outside the input are left over, and meet zeros or give sums that are dropped.
using WideInput = std::array<std::array<std::int16_t, kBlockK>, kTileM>;
/// For each tile's columns, and each pair of rows, the two elements of a column side by side.
using WideWeight = std::array<std::array<std::array<std::int16_t, 2 * kTileN>, kBlockK / 2>, kBlockN / kTileN>;

[[gnu::target("avx2")]] void widen(const Submatrix<const std::uint8_t>& input, WideInput& wide) {
  for (int m = 0; m < input.rows; ++m) {
    const std::uint8_t* row = input.row(m);
#pragma omp simd
    for (std::int64_t k = 0; k < input.columns; ++k) wide[m][k] = row[k];
  }
}

/// A tile's elements of one row, with zeros outside the weight.
[[gnu::target("avx2")]] __m128i codes_at(const Submatrix<const std::int8_t>& weight, int k, int n) {
  __m128i codes = _mm_setzero_si128();
  if (k == weight.rows) return codes;
  if (n + kTileN <= weight.columns) return _mm_loadu_si128(reinterpret_cast<const __m128i*>(weight.row(k) + n));
  std::memcpy(&codes, weight.row(k) + n, weight.columns - n);
  return codes;
}

[[gnu::target("avx2")]] void widen(const Submatrix<const std::int8_t>& weight, WideWeight& wide) {
  for (int k = 0; k < weight.rows; k += 2) {
    for (int n = 0; n < weight.columns; n += kTileN) {
      const __m128i even = codes_at(weight, k, n);
      const __m128i odd = codes_at(weight, k + 1, n);
      auto* pairs = reinterpret_cast<__m256i*>(wide[n / kTileN][k / 2].data());
      _mm256_store_si256(pairs, _mm256_cvtepi8_epi16(_mm_unpacklo_epi8(even, odd)));
      _mm256_store_si256(pairs + 1, _mm256_cvtepi8_epi16(_mm_unpackhi_epi8(even, odd)));
    }
  }
}

/// The sums are unsigned so that they wrap, as the instructions' do.
template <int kRows>
[[gnu::target("avx2")]] void add_tile(const WideInput& input, const WideWeight::value_type& weight, std::int64_t depth,
                                      const Submatrix<std::uint32_t>& output) {
  using Sums = std::uint32_t __attribute__((vector_size(sizeof(__m256i))));
  std::array<Sums, 2 * kRows> sums{};
  for (std::int64_t k = 0; k < depth; k += 2) {
    const auto* pairs = reinterpret_cast<const __m256i*>(weight[k / 2].data());
#pragma GCC unroll 6
    for (int m = 0; m < kRows; ++m) {
      const __m256i pair = _mm256_broadcastd_epi32(_mm_loadu_si32(&input[m][k]));
      sums[2 * m] += reinterpret_cast<Sums>(_mm256_madd_epi16(pair, pairs[0]));
      sums[2 * m + 1] += reinterpret_cast<Sums>(_mm256_madd_epi16(pair, pairs[1]));
    }
  }
#pragma GCC unroll 6
  for (int m = 0; m < kRows; ++m) {
    std::uint32_t* row = output.row(m);
    const std::array halves{sums[2 * m], sums[2 * m + 1]};
    if (output.columns == kTileN) {
      for (int half = 0; half < 2; ++half) {
        auto* place = reinterpret_cast<__m256i*>(row) + half;
        _mm256_storeu_si256(place,
                            _mm256_add_epi32(_mm256_loadu_si256(place), reinterpret_cast<__m256i>(halves[half])));
      }
    } else {
      for (int n = 0; n < output.columns; ++n) row[n] += halves[n / 8][n % 8];
    }
  }
}

/// `weight` and `output` have at most `kBlockN` columns.
void multiply_block(const Submatrix<const std::uint8_t>& input, const Submatrix<const std::int8_t>& weight,
                    const Submatrix<std::uint32_t>& output) {
  constexpr std::array kAddTile{add_tile<1>, add_tile<2>, add_tile<3>, add_tile<4>, add_tile<5>, add_tile<kTileM>};
  alignas(64) WideInput wide_input{};
  alignas(64) WideWeight wide_weight;
  for (std::int64_t m = 0; m < output.rows; ++m) std::fill_n(output.row(m), output.columns, 0);
  for (std::int64_t k = 0; k < weight.rows; k += kBlockK) {
    const auto codes = weight.part(k, 0, kBlockK, kBlockN);
    widen(codes, wide_weight);
    for (std::int64_t m = 0; m < output.rows; m += kTileM) {
      widen(input.part(m, k, kTileM, kBlockK), wide_input);
      for (int n = 0; n < output.columns; n += kTileN) {
        const auto tile = output.part(m, n, kTileM, kTileN);
        kAddTile[tile.rows - 1](wide_input, wide_weight[n / kTileN], codes.rows, tile);
      }
    }
  }
}

}  // namespace

Tensor weight_in_panels(const MatrixCall& call) {
  const MatrixBatch all = batch_of(call.problem);
  const std::int64_t panels = (all.columns + kBlockN - 1) / kBlockN;
  Tensor packed(DType::kInt8, {all.count, panels, all.depth, kBlockN});
  for_each_on_team(all.count * panels, call.problem.threads, [&](std::int64_t panel) {
    const auto plain = plain_panel(call, all, panel / panels, panel % panels * kBlockN);
    std::int8_t* rows = packed.data_as<std::int8_t>() + panel * all.depth * kBlockN;
    for (std::int64_t k = 0; k < all.depth; ++k) std::copy_n(plain.row(k), plain.columns, rows + k * kBlockN);
  });
  return packed;
}

void multiply_bytes(const MatrixCall& call, const Tensor* panels) {
  const MatrixBatch all = batch_of(call.problem);
  const std::int64_t blocks_m = (all.rows + kMostBlockM - 1) / kMostBlockM;
  const std::int64_t blocks_n = (all.columns + kBlockN - 1) / kBlockN;
  const std::int64_t rows = all.count * all.rows;
  const Submatrix input{reinterpret_cast<const std::uint8_t*>(call.input), all.depth, rows, all.depth};
  const Submatrix output{reinterpret_cast<std::uint32_t*>(call.output), all.columns, rows, all.columns};
  for_each_on_team(all.count * blocks_m * blocks_n, call.problem.threads, [&](std::int64_t block) {
    const std::int64_t matrix = block / blocks_n / blocks_m;
    const std::int64_t band = block / blocks_n % blocks_m;
    const std::int64_t height = all.rows * (band + 1) / blocks_m - all.rows * band / blocks_m;
    const std::int64_t top = matrix * all.rows + all.rows * band / blocks_m;
    const std::int64_t left = block % blocks_n * kBlockN;
    auto weight = plain_panel(call, all, matrix, left);
    if (panels != nullptr) {
      weight.data = panels->data_as<std::int8_t>() + (matrix * blocks_n * kBlockN + left) * all.depth;
      weight.stride = kBlockN;
    }
    multiply_block(input.part(top, 0, height, all.depth), weight, output.part(top, left, height, kBlockN));
  });
}
#else
Tensor weight_in_panels(const MatrixCall& /*call*/) { fail(ErrorKind::kInternal, "internal error: there is no AVX2"); }

void multiply_bytes(const MatrixCall& /*call*/, const Tensor* /*panels*/) {
  fail(ErrorKind::kInternal, "internal error: there is no AVX2");
}
#endif

}  // namespace steppe::cpu
