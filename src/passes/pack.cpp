// Prepares convolutions for Hopper's kernel (cuda/kernels/matmul/sm90/hopper_conv.cuh). Packing is made of ordinary
// nodes, which the setup steps fold.
#include "passes/pack.h"

#include <bit>
#include <numeric>

#include "passes/matrix_units.h"

namespace steppe {
namespace {

// The limits of an im2col tensor map.
constexpr std::int64_t kMaxStride = 8;
constexpr std::int64_t kMaxReach = 127;
/// The narrowest tile.
constexpr std::int64_t kColumnUnit = 32;
constexpr std::int64_t kMaxStemChannels = 8;
/// Groups may be merged, with zeros between them, up to this many channels.
constexpr std::int64_t kMaxMergedChannels = 256;

struct Problem {
  Value x;
  Value weight;
  prim::Conv conv;
  int element_bytes = 0;
};

/// The widest row that does not waste much on zeros. Narrow ones cost more loads.
int choose_row_bytes(std::int64_t bytes) {
  if (bytes <= 32) return 32;
  const auto padded = [&](std::int64_t row) { return (bytes + row - 1) / row * row; };
  return padded(128) * 6 <= padded(64) * 7 ? 128 : 64;
}

/// [chunk of channels, tap, output, channel in the chunk], exactly as it will lie in shared memory.
Value pack_weight(Builder& b, Value weight, int element_bytes, int row_bytes) {
  const std::int64_t lanes = 16 / element_bytes;
  const std::int64_t row = row_bytes / element_bytes;
  const Dim taps = weight.dim(1) * weight.dim(2);
  const Dim outputs = round_up(weight.dim(0), kColumnUnit);
  const Dim channels = round_up(weight.dim(3), row);
  const Value padded = b.pad(weight, {0, 0, 0, 0}, {outputs - weight.dim(0), 0, 0, channels - weight.dim(3)},
                             b.scalar(weight.dtype(), 0));
  const auto over = [&](Value x, std::int64_t divisor) { return b.map(MapOp::kDiv, {x, b.scalar(Expr(divisor))}); };
  const auto modulo = [&](Value x, std::int64_t divisor) { return b.map(MapOp::kRem, {x, b.scalar(Expr(divisor))}); };
  const auto times = [&](Value x, std::int64_t factor) { return x * b.scalar(Expr(factor)); };

  // Of each 8 columns, a thread's accumulators hold 2. This order makes its columns `lanes` adjacent channels.
  const Value column = b.iota(outputs, 2, 4);
  const Value output = times(over(column, 4 * lanes), 4 * lanes) + times(over(modulo(column, 8), 2), lanes) +
                       times(over(modulo(column, 4 * lanes), 8), 2) + modulo(column, 2);
  // The swizzle of shared memory: bits 7 and up of a byte's address flip bits 4 and up.
  const Value position = b.iota(row, 3, 4);
  const Value flips = times(modulo(over(column, 128 / row_bytes), row_bytes / 16), lanes);
  const Value channel = times(b.iota(floor_div(channels, row), 0, 4), row) + b.map(MapOp::kXor, {position, flips});
  const Value packed = b.gather(b.reshape(padded, {outputs, taps, channels}), {output, b.iota(taps, 1, 4), channel},
                                {false, false, false});
  return element_bytes == 4 ? b.map(MapOp::kRoundTf32, {packed}) : packed;
}

/// With few channels, the taps along a row lie next to each other, and serve as the channels of overlapping pixels.
void fold_row_into_channels(Rewriter& r, Problem& problem, const Dim& columns) {
  Builder& b = r.builder();
  prim::Window& window = problem.conv.window;
  const Value x = problem.x;
  const std::int64_t lanes = 16 / problem.element_bytes;
  const std::int64_t unit = lanes / std::gcd(lanes, window.strides[1]);
  const Dim channels = round_up(x.dim(3), unit);
  const Dim width = round_up(window.before[1] + x.dim(2) + window.after[1], lanes / std::gcd(lanes, channels.offset()));
  const Value zero = b.scalar(x.dtype(), 0);
  const Value padded =
      r.pad(x, {0, 0, window.before[1], 0}, {0, 0, width - window.before[1] - x.dim(2), channels - x.dim(3)}, zero);
  const Value rows = r.reshape(padded, {x.dim(0), x.dim(1), width * channels});
  problem.x = b.windows(rows, 2, columns, channels * window.strides[1], channels * window.taps[1], 1);
  const Value weight = r.pad(problem.weight, {0, 0, 0, 0}, {0, 0, 0, channels - x.dim(3)}, zero);
  problem.weight = r.reshape(weight, {weight.dim(0), weight.dim(1), 1, problem.x.dim(3)});
  window.taps[1] = window.strides[1] = 1;
  window.before[1] = window.after[1] = 0;
}

/// A tile of outputs must lie in one group, so small groups are merged into block-diagonal ones.
bool merge_groups(Builder& b, Problem& problem) {
  const Value weight = problem.weight;
  const std::int64_t groups = problem.conv.groups;
  const std::int64_t outputs = weight.dim(0).offset() / groups;
  const std::int64_t channels = weight.dim(3).offset();
  std::int64_t merged = 1;
  const auto tiles = [&] {
    return merged * outputs % kColumnUnit == 0 && merged * channels * problem.element_bytes % 32 == 0;
  };
  while (merged < groups && (groups % merged != 0 || !tiles())) ++merged;
  if (merged == 1) return true;
  if (merged * channels > kMaxMergedChannels) return false;
  const Value group = b.map(MapOp::kDiv, {b.iota(weight.dim(0), 0, 5), b.scalar(Expr(outputs))});
  const Value is_own = b.equal(b.map(MapOp::kRem, {group, b.scalar(Expr(merged))}), b.iota(merged, 3, 5));
  const Value blocks = b.select(is_own, b.unsqueeze(weight, {3}), b.scalar(weight.dtype(), 0));
  problem.weight = b.reshape(blocks, {weight.dim(0), weight.dim(1), weight.dim(2), merged * channels});
  problem.conv.groups /= merged;
  return true;
}

}  // namespace

Value packed_conv(Rewriter& r, Value x, Value weight, prim::Conv conv, const Shape& shape) {
  Builder& b = r.builder();
  prim::Window& given = conv.window;
  if (!r.target().has_hopper_kernels || !uses_tensor_cores(x.dtype(), r.target()) || !weight->is_constant) return {};
  if (given.taps.size() == 1) {
    for (auto* list : {&given.taps, &given.strides, &given.dilations}) list->insert(list->begin(), 1);
    for (auto* list : {&given.before, &given.after}) list->insert(list->begin(), 0);
    const Value planar = packed_conv(r, r.reshape(x, {x.dim(0), 1, x.dim(1), x.dim(2)}), b.unsqueeze(weight, {1}), conv,
                                     {shape[0], 1, shape[1], shape[2]});
    return planar ? r.reshape(planar, shape) : planar;
  }
  if (given.taps.size() != 2) return {};
  for (int axis = 0; axis < 2; ++axis) {
    if (given.strides[axis] > kMaxStride || (given.taps[axis] - 1) * given.dilations[axis] > kMaxReach) return {};
  }

  Problem problem{x, weight, conv, operand_bytes(x.dtype(), r.target())};
  prim::Window& window = problem.conv.window;
  if (conv.groups > 1 && !merge_groups(b, problem)) return {};
  if (conv.groups == 1 && x.dim(3).offset() <= kMaxStemChannels && window.taps[1] > 1 && window.dilations[1] == 1) {
    fold_row_into_channels(r, problem, shape[2]);
  }
  const auto is_near = [](const Dim& amount) { return amount.range().high <= kMaxReach; };
  if (!is_near(window.before[0]) || !is_near(window.before[1]) || !is_near(window.after[0]) ||
      !is_near(window.after[1])) {
    problem.x = r.pad(problem.x, {0, window.before[0], window.before[1], 0}, {0, window.after[0], window.after[1], 0},
                      b.scalar(x.dtype(), 0));
    window.before = window.after = {0, 0};
  }
  const int row_bytes = choose_row_bytes(problem.weight.dim(3).offset() * problem.element_bytes);
  return b.add(prim::PackedConv{window, problem.conv.groups, row_bytes},
               {problem.x, pack_weight(b, problem.weight, problem.element_bytes, row_bytes)}, x.dtype(), shape);
}

}  // namespace steppe
