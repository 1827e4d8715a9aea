// The tensor cores: ldmatrix, mma.sync and wgmma.
#include <bit>
#include <cmath>
#include <cstring>

#include "access.h"
#include "base/dtype.h"
#include "ir/scalar_math.h"
#include "sync.h"

namespace steppe::host_gpu {
namespace {

constexpr int kMostColumns = 256;
/// Each instruction covers 32 bytes of the reduction axis: 8 words, of one, two or four elements.
constexpr int kWords = 8;
constexpr int kHalfDepth = 16;
constexpr int kMostDepth = 32;

constexpr bool is_integer(Operand type) { return type == Operand::kInt8 || type == Operand::kUint8; }
constexpr int depth_of(Operand type) {
  return type == Operand::kTf32 ? kWords : is_integer(type) || type == Operand::kFloat8 ? kMostDepth : kHalfDepth;
}
constexpr Operand type_of_b(Operand type) { return is_integer(type) ? Operand::kInt8 : type; }

const float* half_table() {
  static const float* const table = [] {
    auto* values = new float[1 << 16];
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = float16_to_float(bits);
    return values;
  }();
  return table;
}

/// A matrix with the reduction axis outermost. Both operands permute that axis alike, which changes no sum.
template <int kWidth>
struct Unpacked {
  void set(Operand type, const float* halves, int word, int position, unsigned bits) {
    if (type == Operand::kTf32) {
      values[word][position] = std::bit_cast<float>(bits & ~0x1fffU);
    } else if (depth_of(type) == kMostDepth) {
      for (int i = 0; i < 4; ++i) {
        const auto code = static_cast<std::uint8_t>(bits >> 8 * i);
        values[word + i * kWords][position] = type == Operand::kFloat8 ? math::from_float8(code)
                                              : type == Operand::kInt8
                                                  ? static_cast<float>(static_cast<std::int8_t>(code))
                                                  : static_cast<float>(code);
      }
    } else if (type == Operand::kBfloat16) {
      values[word][position] = bfloat16_to_float(bits & 0xffff);
      values[word + kWords][position] = bfloat16_to_float(bits >> 16);
    } else {
      values[word][position] = halves[bits & 0xffff];
      values[word + kWords][position] = halves[bits >> 16];
    }
  }
  float values[kMostDepth][kWidth];
};

/// Rows `row` and `row + 8` by 8 columns: what four neighbouring lanes hold of the sums. A float holds 32 products of
/// integers exactly.
struct Patch {
  template <int kRows, int kColumns>
  Patch(Operand type, const Unpacked<kRows>& a, int row, const Unpacked<kColumns>& b, int column) {
    using Four = float __attribute__((vector_size(16)));
    Four sums[2][2] = {};
    for (int k = 0; k < depth_of(type); ++k) {
      Four left;
      Four right;
      std::memcpy(&left, &b.values[k][column], sizeof(Four));
      std::memcpy(&right, &b.values[k][column + 4], sizeof(Four));
      sums[0][0] += a.values[k][row] * left;
      sums[0][1] += a.values[k][row] * right;
      sums[1][0] += a.values[k][row + 8] * left;
      sums[1][1] += a.values[k][row + 8] * right;
    }
    std::memcpy(values, sums, sizeof(values));
  }

  /// To the four sums from `first` on.
  void add_to(Operand type, void* sums, int first, int lane) const {
    for (int i = 0; i < 4; ++i) {
      const float value = values[i / 2][lane % 4 * 2 + i % 2];
      if (is_integer(type)) {
        static_cast<unsigned*>(sums)[first + i] += static_cast<int>(value);
      } else {
        static_cast<float*>(sums)[first + i] += value;
      }
    }
  }

  float values[2][8];
};

/// wgmma adds products of float8 with 14 significant bits: it aligns all terms to the largest, and truncates each of
/// them and their sum.
float add_truncating(float sum, const Unpacked<64>& a, int row, const Unpacked<kMostColumns>& b, int column) {
  constexpr int kFractionBits = 13;
  float terms[kMostDepth];
  float largest = std::abs(sum);
  for (int k = 0; k < kMostDepth; ++k) {
    terms[k] = a.values[k][row] * b.values[k][column];
    if (std::isnan(terms[k])) return terms[k];
    largest = std::max(largest, std::abs(terms[k]));
  }
  if (largest == 0 || std::isnan(sum)) return sum;
  const float per_unit = std::ldexp(1.F, kFractionBits - std::ilogb(largest));
  auto units = static_cast<int>(sum * per_unit);
  for (const float term : terms) units += static_cast<int>(term * per_unit);
  return std::bit_cast<float>(std::bit_cast<unsigned>(static_cast<float>(units) / per_unit) &
                              ~0U << (23 - kFractionBits));
}

struct FragmentLoad {
  unsigned* fragments;
  const std::byte* row;
};

template <bool kTransposed>
void load_for_warp(const Lanes& lanes) {
  const auto lane_at = [&](int lane) { return static_cast<const FragmentLoad*>(lanes[lane]); };
  for (int matrix = 0; matrix < 4; ++matrix) {
    std::uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(rows[row], lane_at(8 * matrix + row)->row, 16);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int i = lane / 4;
      const int j = lane % 4 * 2;
      lane_at(lane)->fragments[matrix] =
          kTransposed ? rows[j][i] | unsigned{rows[j + 1][i]} << 16 : rows[i][j] | unsigned{rows[i][j + 1]} << 16;
    }
  }
}

struct WarpMma {
  Operand type;
  void* sums;
  const unsigned* a;
  unsigned b[2];
};

void multiply_for_warp(const Lanes& lanes) {
  const Operand type = static_cast<const WarpMma*>(lanes[0])->type;
  const float* halves = half_table();
  Unpacked<16> a;
  Unpacked<8> b;
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& mine = *static_cast<const WarpMma*>(lanes[lane]);
    for (int i = 0; i < 4; ++i) a.set(type, halves, lane % 4 + i / 2 * 4, lane / 4 + i % 2 * 8, mine.a[i]);
    for (int i = 0; i < 2; ++i) b.set(type_of_b(type), halves, lane % 4 + i * 4, lane / 4, mine.b[i]);
  }
  for (int row = 0; row < 8; ++row) {
    const Patch patch(type, a, row, b, 0);
    for (int lane = 4 * row; lane < 4 * row + 4; ++lane)
      patch.add_to(type, static_cast<WarpMma*>(lanes[lane])->sums, 0, lane);
  }
}

/// Reads `count` rows of an operand whose reduction axis is innermost.
template <int kWidth>
void read_operand(Operand type, std::uint64_t descriptor, int count, Unpacked<kWidth>& operand) {
  const auto field = [&](int bit) { return static_cast<unsigned>(descriptor >> bit & 0x3fff) << 4; };
  if ((descriptor & 0x3fffc000c000c000) != 0) fault("the descriptor {:#x} has a base offset or stray bits", descriptor);
  const unsigned start = this_block().rank << 24 | field(0);
  const unsigned mode = descriptor >> 62;
  const unsigned span = mode == 0 ? 16 : 256 >> mode;
  const unsigned second_chunk = mode == 0 ? field(16) : 16;
  const float* halves = half_table();
  for (int row = 0; row < count; ++row) {
    for (int chunk = 0; chunk < 2; ++chunk) {
      const unsigned address = swizzle(start + row / 8 * field(32) + row % 8 * span + chunk * second_chunk, span);
      unsigned words[4];
      std::memcpy(words, shared_range(address, 16, 16, "a wgmma's read"), 16);
      require_fenced(address, 16, "a wgmma");
      for (int i = 0; i < 4; ++i) operand.set(type, halves, 4 * chunk + i, row, words[i]);
    }
  }
}

/// Reads `count` columns of a 16-bit operand whose reduction axis is outermost.
void read_n_major(Operand type, std::uint64_t descriptor, int count, Unpacked<kMostColumns>& operand) {
  const auto field = [&](int bit) { return static_cast<unsigned>(descriptor >> bit & 0x3fff) << 4; };
  if (descriptor >> 62 != 1) fault("an N-major operand is emulated only with the 128-byte swizzle");
  const unsigned start = this_block().rank << 24 | field(0);
  const float* halves = half_table();
  for (int column = 0; column < count; column += 8) {
    std::uint16_t rows[kHalfDepth][8];
    for (int k = 0; k < kHalfDepth; ++k) {
      const unsigned address =
          swizzle(start + column / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + column % 64 * 2, 128);
      std::memcpy(rows[k], shared_range(address, 16, 16, "a wgmma's read"), 16);
      require_fenced(address, 16, "a wgmma");
    }
    for (int word = 0; word < kWords; ++word) {
      for (int i = 0; i < 8; ++i)
        operand.set(type, halves, word, column + i, rows[2 * word][i] | unsigned{rows[2 * word + 1][i]} << 16);
    }
  }
}

void read_fragments(const Thread* threads, std::size_t index, Unpacked<64>& operand) {
  const float* halves = half_table();
  for (int t = 0; t < kWarpgroupSize; ++t) {
    if (index >= threads[t].mmas.size() || threads[t].mmas[index].mma.a_fragment == nullptr)
      fault("threads {} and {} disagree about a wgmma", threads[0].index, threads[t].index);
    const GroupMma& mma = threads[t].mmas[index].mma;
    for (int i = 0; i < 4; ++i)
      operand.set(mma.type, halves, t % 4 + i / 2 * 4, t / kWarpSize * 16 + t % kWarpSize / 4 + i % 2 * 8,
                  mma.a_fragment[i]);
  }
}

void multiply_for_group(const Thread* threads, std::size_t index) {
  const GroupMma& mma = threads[0].mmas[index].mma;
  static Unpacked<64> a;
  static Unpacked<kMostColumns> b;
  if (mma.a_fragment != nullptr) {
    read_fragments(threads, index, a);
  } else {
    read_operand(mma.type, mma.a_descriptor, 64, a);
  }
  if (mma.a_fragment != nullptr && mma.type != Operand::kTf32) {
    read_n_major(mma.type, mma.b_descriptor, mma.columns, b);
  } else {
    read_operand(type_of_b(mma.type), mma.b_descriptor, mma.columns, b);
  }
  for (int first = 0; first < kWarpgroupSize; first += 4) {
    void* sums[4];
    for (int i = 0; i < 4; ++i) {
      const std::vector<PendingMma>& theirs = threads[first + i].mmas;
      if (index >= theirs.size() || theirs[index].mma.a_descriptor != mma.a_descriptor ||
          theirs[index].mma.b_descriptor != mma.b_descriptor || theirs[index].mma.accumulates != mma.accumulates) {
        fault("threads {} and {} disagree about a wgmma", threads[0].index, threads[first + i].index);
      }
      sums[i] = theirs[index].mma.sums;
      if (!mma.accumulates) std::memset(sums[i], 0, mma.columns / 2 * sizeof(float));
    }
    const int row = first / kWarpSize * 16 + first % kWarpSize / 4;
    for (int column = 0; column < mma.columns; column += 8) {
      if (mma.type == Operand::kFloat8) {
        for (int i = 0; i < 16; ++i) {
          float& sum = static_cast<float*>(sums[i / 4])[column / 2 + i % 4];
          sum = add_truncating(sum, a, row + i % 4 / 2 * 8, b, column + i / 4 * 2 + i % 2);
        }
        continue;
      }
      const Patch patch(mma.type, a, row, b, column);
      for (int i = 0; i < 4; ++i) patch.add_to(mma.type, sums[i], column / 2, i);
    }
  }
}

}  // namespace

float widen_half(unsigned short bits) { return half_table()[bits]; }
unsigned short narrow_to_half(float value) { return float_to_float16(value); }
unsigned short narrow_to_bfloat16(float value) { return float_to_bfloat16(value); }

void load_fragments(unsigned* fragments, const void* row, bool transposed) {
  FragmentLoad load{fragments, shared_range(to_shared_address(row), 16, 16, "an ldmatrix")};
  meet_whole_warp("at an ldmatrix", &load, transposed ? load_for_warp<true> : load_for_warp<false>);
}

void warp_mma(Operand type, void* sums, const unsigned* a, unsigned b0, unsigned b1) {
  if (type == Operand::kTf32 || type == Operand::kBfloat16) require_capability(80, "tf32 or bfloat16");
  if (type == Operand::kFloat8) require_capability(89, "float8");
  WarpMma mma{type, sums, a, {b0, b1}};
  meet_whole_warp("at an mma", &mma, multiply_for_warp);
}

void fence_group_mma() { this_thread().has_fenced_mma = true; }

void start_group_mma(const GroupMma& mma) {
  require_capability(90, "wgmma");
  Thread& thread = this_thread();
  if (!thread.has_fenced_mma) fault("a wgmma comes before any wgmma.fence");
  if ((thread.index | (kWarpgroupSize - 1)) >= std::ssize(thread.block->threads)) fault("the warpgroup is not whole");
  thread.mmas.push_back({mma, thread.mma_commits});
}

void commit_group_mmas() { ++this_thread().mma_commits; }

void wait_for_group_mmas(unsigned groups_left) {
  Thread& thread = this_thread();
  std::size_t due = 0;
  while (due < thread.mmas.size() && thread.mmas[due].group + groups_left < thread.mma_commits) ++due;
  if (due == 0) return;

  Waiters& waiters = thread.block->mma_waiters[thread.index / kWarpgroupSize];
  if (waiters.size() + 1 < kWarpgroupSize) {
    waiters.push_back(&thread);
    suspend("at wgmma.wait_group {}", groups_left);
  } else {
    for (std::size_t i = 0; i < due; ++i) multiply_for_group(&thread - thread.index % kWarpgroupSize, i);
    wake_all(waiters);
  }
  thread.mmas.erase(thread.mmas.begin(), thread.mmas.begin() + due);
}

}  // namespace steppe::host_gpu
