#include "cuda/kernels/matmul/sm90/packing.h"

#include <numeric>

#include "ir/plain_views.h"

namespace steppe::cuda::sm90 {
namespace {

// The limits of an im2col tensor map.
constexpr std::int64_t kMaxStride = 8;
constexpr std::int64_t kMaxReach = 127;
/// The narrowest tile.
constexpr std::int64_t kColumnUnit = 32;
constexpr std::int64_t kMaxStemChannels = 8;
/// Groups may be merged, with zeros between them, up to this many channels.
constexpr std::int64_t kMaxMergedChannels = 256;

struct Convolution {
  Value x;
  Value weight;
  prim::Conv conv;
  const OperandTraits* operand;
};

/// The widest that does not waste much on zeros. Narrow ones cost more loads.
int choose_tile_k_bytes(std::int64_t bytes) {
  if (bytes <= 32) return 32;
  const auto padded = [&](std::int64_t row) { return (bytes + row - 1) / row * row; };
  return padded(128) * 6 <= padded(64) * 7 ? 128 : 64;
}

/// From [output, height, width, channel] to the axes of `PackedAxis`.
Value pack_weight(Value weight, const OperandTraits& operand) {
  Builder& b = builder_of(weight);
  const int row_bytes = choose_tile_k_bytes(weight.dim(3).offset() * operand.bytes());
  const std::int64_t lanes = operand.lanes();
  const std::int64_t row = row_bytes / operand.bytes();
  const Dim taps = weight.dim(1) * weight.dim(2);
  const Dim outputs = round_up(weight.dim(0), kColumnUnit);
  const Dim channels = round_up(weight.dim(3), row);
  const Value padded = b.pad(weight, {0, 0, 0, 0}, {outputs - weight.dim(0), 0, 0, channels - weight.dim(3)},
                             b.scalar(weight.dtype(), 0));
  const auto over = [&](Value x, std::int64_t divisor) { return b.map(MapOp::kDiv, {x, b.scalar(Expr(divisor))}); };
  const auto modulo = [&](Value x, std::int64_t divisor) { return b.map(MapOp::kRem, {x, b.scalar(Expr(divisor))}); };
  const auto times = [&](Value x, std::int64_t factor) { return x * b.scalar(Expr(factor)); };

  // Of each instruction's 8 columns, a thread's accumulators hold 2. This order makes its columns in a unit of
  // `4 * lanes` adjacent channels.
  const Value column = b.iota(outputs, kOutputAxis, 4);
  const Value unit = over(column, 4 * lanes);
  const Value thread = over(modulo(column, 8), 2);
  const Value instruction = over(modulo(column, 4 * lanes), 8);
  const Value output = times(unit, 4 * lanes) + times(thread, lanes) + times(instruction, 2) + modulo(column, 2);
  // The swizzle of shared memory: bits 7 and up of a byte's address flip bits 4 and up.
  const Value position = b.iota(row, kTileKAxis, 4);
  const Value flips = times(modulo(over(column, 128 / row_bytes), row_bytes / kVectorBytes), lanes);
  const Value channel =
      times(b.iota(floor_div(channels, row), kChunkAxis, 4), row) + b.map(MapOp::kXor, {position, flips});
  const Value packed = b.gather(b.reshape(padded, {outputs, taps, channels}),
                                {output, b.iota(taps, kTapAxis, 4), channel}, {false, false, false});
  return operand.rounding ? b.map(*operand.rounding, {packed}) : packed;
}

/// With few channels, the taps along a row lie next to each other, and serve as the channels of overlapping pixels.
void fold_row_into_channels(Convolution& problem, const Dim& columns) {
  Builder& b = builder_of(problem.x);
  prim::Window& window = problem.conv.window;
  const Value x = problem.x;
  const std::int64_t lanes = problem.operand->lanes();
  const std::int64_t unit = lanes / std::gcd(lanes, window.strides[1]);
  const Dim channels = round_up(x.dim(3), unit);
  const Dim width = round_up(window.before[1] + x.dim(2) + window.after[1], lanes / std::gcd(lanes, channels.offset()));
  const Value zero = b.scalar(x.dtype(), 0);
  const Value padded =
      plain_pad(x, {0, 0, window.before[1], 0}, {0, 0, width - window.before[1] - x.dim(2), channels - x.dim(3)}, zero);
  const Value rows = plain_reshape(padded, {x.dim(0), x.dim(1), width * channels});
  problem.x = b.windows(rows, 2, columns, channels * window.strides[1], channels * window.taps[1], 1);
  const Value weight = plain_pad(problem.weight, {0, 0, 0, 0}, {0, 0, 0, channels - x.dim(3)}, zero);
  problem.weight = plain_reshape(weight, {weight.dim(0), weight.dim(1), 1, problem.x.dim(3)});
  window.taps[1] = window.strides[1] = 1;
  window.before[1] = window.after[1] = 0;
}

/// A tile of outputs must lie in one group, so small groups are merged into block-diagonal ones.
bool merge_groups(Builder& b, Convolution& problem) {
  const Value weight = problem.weight;
  const std::int64_t groups = problem.conv.groups;
  const std::int64_t outputs = weight.dim(0).offset() / groups;
  const std::int64_t channels = weight.dim(3).offset();
  std::int64_t merged = 1;
  const auto tiles = [&] {
    return merged * outputs % kColumnUnit == 0 && merged * channels * problem.operand->bytes() % kMmaKBytes == 0;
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

Value packed_conv(const MatrixWork& work, prim::Conv conv, const OperandTraits& operand) {
  const auto& [x, weight, shape, precision] = work;
  Builder& b = builder_of(x);
  prim::Window& given = conv.window;
  if (!operand.uses_tensor_cores() || !weight->is_constant) return {};
  if (given.taps.size() == 1) {
    for (auto* list : {&given.taps, &given.strides, &given.dilations}) list->insert(list->begin(), 1);
    for (auto* list : {&given.before, &given.after}) list->insert(list->begin(), 0);
    const Value planar = packed_conv({plain_reshape(x, {x.dim(0), 1, x.dim(1), x.dim(2)}),
                                      b.unsqueeze(weight, {1}),
                                      {shape[0], 1, shape[1], shape[2]},
                                      precision},
                                     conv, operand);
    return planar ? plain_reshape(planar, shape) : planar;
  }
  if (given.taps.size() != 2) return {};
  for (int axis = 0; axis < 2; ++axis) {
    if (given.strides[axis] > kMaxStride || (given.taps[axis] - 1) * given.dilations[axis] > kMaxReach) return {};
  }

  Convolution problem{x, weight, conv, &operand};
  prim::Window& window = problem.conv.window;
  if (conv.groups > 1 && !merge_groups(b, problem)) return {};
  if (conv.groups == 1 && x.dim(3).offset() <= kMaxStemChannels && window.taps[1] > 1 && window.dilations[1] == 1) {
    fold_row_into_channels(problem, shape[2]);
  }
  const auto is_near = [](const Dim& amount) { return amount.range().high <= kMaxReach; };
  if (!is_near(window.before[0]) || !is_near(window.before[1]) || !is_near(window.after[0]) ||
      !is_near(window.after[1])) {
    problem.x = plain_pad(problem.x, {0, window.before[0], window.before[1], 0},
                          {0, window.after[0], window.after[1], 0}, b.scalar(x.dtype(), 0));
    window.before = window.after = {0, 0};
  }
  return b.add(prim::PackedConv{window, problem.conv.groups}, {problem.x, pack_weight(problem.weight, operand)},
               x.dtype(), shape);
}

Value packed_matmul(const MatrixWork& work, const prim::MatMul& product, const OperandTraits& operand) {
  const auto& [x, weight, shape, precision] = work;
  if (!operand.uses_tensor_cores() || !weight->is_constant || weight.rank() != 2) return {};
  Builder& b = builder_of(x);
  const Dim m = steppe::product(Shape(shape.begin(), shape.end() - 1));
  const Value rows = plain_reshape(x, {m, x.dim(-1)});
  const Value one_tap = plain_reshape(b.transpose(weight, {1, 0}), {weight.dim(1), 1, 1, weight.dim(0)});
  const Value packed = b.add(prim::PackedMatMul{product.is_convolution}, {rows, pack_weight(one_tap, operand)},
                             x.dtype(), {m, weight.dim(1)});
  return plain_reshape(packed, shape);
}

}  // namespace steppe::cuda::sm90
