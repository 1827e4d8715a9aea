#include "cuda/kernels/matmul/sm90/packing.h"

#include <algorithm>
#include <numeric>

#include "ir/plain_views.h"

namespace steppe::cuda::sm90 {
namespace {

// The limits of an im2col tensor map.
constexpr std::int64_t kMaxStride = 8;
constexpr std::int64_t kMaxReach = 127;
constexpr std::int64_t kMaxReachInVolume = 15;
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

/// `shape` with `last` in place of its last `count` extents.
Shape ending_in(Shape shape, int count, const Shape& last) {
  shape.erase(shape.end() - count, shape.end());
  shape.insert(shape.end(), last.begin(), last.end());
  return shape;
}

/// A weight that the run computes is packed in every run, which costs a launch and a trip through memory. Each of the
/// result's `rows` wins some of that back. Where those are unknown, only a weight that is quick to pack is risked.
bool repays_packing(Value weight, const Dim& rows) {
  constexpr std::int64_t kLeastRows = 2048;
  constexpr std::int64_t kLeastMultiplyAdds = std::int64_t{1} << 30;
  constexpr std::int64_t kLeastRiskedWeights = 1 << 14;
  constexpr std::int64_t kMostRiskedWeights = 1 << 20;
  if (weight->is_constant) return true;
  if (!std::ranges::all_of(weight.shape(), &Expr::is_constant) || weight.size() == 0) return false;
  const std::int64_t weights = weight.size().offset();
  const std::int64_t needed = std::max(kLeastRows, kLeastMultiplyAdds / weights);
  return rows.range().low >= needed ||
         (rows.range().high >= needed && weights >= kLeastRiskedWeights && weights <= kMostRiskedWeights);
}

/// The widest that does not waste much on zeros. Narrow ones cost more loads.
int choose_tile_k_bytes(std::int64_t bytes) {
  if (bytes <= 32) return 32;
  const auto padded = [&](std::int64_t row) { return (bytes + row - 1) / row * row; };
  return padded(128) * 6 <= padded(64) * 7 ? 128 : 64;
}

/// Whether a thread should hold whole vectors of codes. Its tile is then a multiple of 64 wide.
bool suits_codes(const MatrixWork& work, std::int64_t groups) {
  constexpr std::int64_t kUnit = std::int64_t{4} * result_lanes(1, true);
  const std::int64_t outputs = work.shape.back().offset() / groups;
  return work.gives_codes && (outputs % kUnit == 0 || (groups == 1 && outputs % kUnit > kColumnUnit));
}

/// From [output, taps..., channel] to the axes of `PackedAxis`.
Value pack_weight(Value weight, const OperandTraits& operand, bool gives_codes) {
  Builder& b = builder_of(weight);
  const int row_bytes = choose_tile_k_bytes(weight.dim(-1).offset() * operand.bytes());
  const std::int64_t lanes = result_lanes(operand.bytes(), gives_codes);
  const std::int64_t row = row_bytes / operand.bytes();
  const Dim taps = product(Shape(weight.shape().begin() + 1, weight.shape().end() - 1));
  const Dim outputs = round_up(weight.dim(0), kColumnUnit);
  const Dim channels = round_up(weight.dim(-1), row);
  const Shape none(weight.rank(), 0);
  Shape missing = ending_in(none, 1, {channels - weight.dim(-1)});
  missing[0] = outputs - weight.dim(0);
  const Value padded = b.pad(weight, none, missing, b.scalar(weight.dtype(), 0));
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
  const Value flips = times(modulo(over(column, 128 / row_bytes), row_bytes / kVectorBytes), operand.lanes());
  const Value channel =
      times(b.iota(floor_div(channels, row), kChunkAxis, 4), row) + b.map(MapOp::kXor, {position, flips});
  const Value packed = b.gather(b.reshape(padded, {outputs, taps, channels}),
                                {output, b.iota(taps, kTapAxis, 4), channel}, {false, false, false});
  return operand.rounding ? b.map(*operand.rounding, {packed}) : packed;
}

/// The taps along a row lie next to each other, and can serve as the channels of overlapping pixels. That fills a
/// tile's K where channels are few, and lifts the limits on the row's stride and taps, as a filter bank needs.
void fold_row_into_channels(Convolution& problem, const Dim& columns) {
  Builder& b = builder_of(problem.x);
  prim::Window& window = problem.conv.window;
  const Value x = problem.x;
  const std::int64_t lanes = problem.operand->lanes();
  const std::int64_t unit = lanes / std::gcd(lanes, window.strides.back());
  const Dim channels = round_up(x.dim(-1), unit);
  const Dim filled = window.before.back() + x.dim(-2);
  const Dim width = round_up(filled + window.after.back(), lanes / std::gcd(lanes, channels.offset()));
  const Value zero = b.scalar(x.dtype(), 0);
  const Shape none(x.rank(), 0);
  const Value padded = plain_pad(x, ending_in(none, 2, {window.before.back(), 0}),
                                 ending_in(none, 2, {width - filled, channels - x.dim(-1)}), zero);
  const Value rows = plain_reshape(padded, ending_in(x.shape(), 2, {width * channels}));
  problem.x =
      b.windows(rows, x.rank() - 2, columns, channels * window.strides.back(), channels * window.taps.back(), 1);
  const Value weight = plain_pad(problem.weight, none, ending_in(none, 1, {channels - x.dim(-1)}), zero);
  problem.weight = plain_reshape(weight, ending_in(weight.shape(), 2, {1, problem.x.dim(-1)}));
  window.taps.back() = window.strides.back() = 1;
  window.before.back() = window.after.back() = 0;
}

/// A tile of outputs must lie in one group, so small groups are merged into block-diagonal ones.
bool merge_groups(Builder& b, Convolution& problem) {
  const Value weight = problem.weight;
  const std::int64_t groups = problem.conv.groups;
  const std::int64_t outputs = weight.dim(0).offset() / groups;
  const std::int64_t channels = weight.dim(-1).offset();
  std::int64_t merged = 1;
  const auto tiles = [&] {
    return merged * outputs % kColumnUnit == 0 && merged * channels * problem.operand->bytes() % kMmaKBytes == 0;
  };
  while (merged < groups && (groups % merged != 0 || !tiles())) ++merged;
  if (merged == 1) return true;
  if (merged * channels > kMaxMergedChannels) return false;
  const int rank = weight.rank();
  const Value group = b.map(MapOp::kDiv, {b.iota(weight.dim(0), 0, rank + 1), b.scalar(Expr(outputs))});
  const Value is_own = b.equal(b.map(MapOp::kRem, {group, b.scalar(Expr(merged))}), b.iota(merged, rank - 1, rank + 1));
  const Value blocks = b.select(is_own, b.unsqueeze(weight, {rank - 1}), b.scalar(weight.dtype(), 0));
  problem.weight = b.reshape(blocks, ending_in(weight.shape(), 1, {merged * channels}));
  problem.conv.groups /= merged;
  return true;
}

}  // namespace

Value packed_conv(const MatrixWork& work, prim::Conv conv, const OperandTraits& operand) {
  const auto& [x, weight, shape, precision, wants_codes, prologue] = work;
  Builder& b = builder_of(x);
  prim::Window& given = conv.window;
  if (!operand.uses_tensor_cores() || !repays_packing(weight, product(ending_in(shape, 1, {})))) return {};
  if (given.taps.size() == 1) {
    for (auto* list : {&given.taps, &given.strides, &given.dilations}) list->insert(list->begin(), 1);
    for (auto* list : {&given.before, &given.after}) list->insert(list->begin(), 0);
    const Value planar = packed_conv({plain_reshape(x, {x.dim(0), 1, x.dim(1), x.dim(2)}),
                                      b.unsqueeze(weight, {1}),
                                      {shape[0], 1, shape[1], shape[2]},
                                      precision,
                                      wants_codes},
                                     conv, operand);
    return planar ? plain_reshape(planar, shape) : planar;
  }
  if (given.taps.size() > 3) return {};
  const bool is_volume = given.taps.size() == 3;
  // Windows that do not overlap are the rows of a plain product.
  if (is_volume && conv.groups == 1 && std::ranges::equal(given.taps, given.strides, std::less_equal())) return {};
  const std::int64_t reach = is_volume ? kMaxReachInVolume : kMaxReach;
  const auto is_beyond_map = [&](std::size_t axis) {
    return given.strides[axis] > kMaxStride || (given.taps[axis] - 1) * given.dilations[axis] > reach;
  };
  const std::size_t across = given.taps.size() - 1;
  const bool may_fold = conv.groups == 1 && given.taps[across] > 1 && given.dilations[across] == 1;
  const bool must_fold = is_beyond_map(across);
  if (must_fold && (!may_fold || given.taps[across] <= given.strides[across])) return {};
  for (std::size_t axis = 0; axis < across; ++axis) {
    if (is_beyond_map(axis)) return {};
  }

  Convolution problem{x, weight, conv, &operand};
  prim::Window& window = problem.conv.window;
  if (conv.groups > 1 && !merge_groups(b, problem)) return {};
  if (must_fold || (may_fold && x.dim(-1).offset() <= std::max<std::int64_t>(kMaxStemChannels, operand.lanes())))
    fold_row_into_channels(problem, shape.rbegin()[1]);
  const auto is_near = [&](const Dim& amount) { return amount.range().high <= reach; };
  if (!std::ranges::all_of(window.before, is_near) || !std::ranges::all_of(window.after, is_near)) {
    const auto on_all_axes = [](Shape pads) {
      pads.insert(pads.begin(), 0);
      pads.emplace_back(0);
      return pads;
    };
    problem.x = plain_pad(problem.x, on_all_axes(window.before), on_all_axes(window.after), b.scalar(x.dtype(), 0));
    window.before = window.after = Shape(window.taps.size(), 0);
  }
  const bool gives_codes = suits_codes(work, problem.conv.groups);
  Values inputs{problem.x, pack_weight(problem.weight, operand, gives_codes)};
  if (prologue) inputs.push_back(prologue);
  return b.add(prim::PackedConv{window, problem.conv.groups, gives_codes}, inputs, sum_type(x, weight), shape);
}

Value packed_matmul(const MatrixWork& work, const prim::MatMul& product, const OperandTraits& operand) {
  const auto& [x, weight, shape, precision, wants_codes, prologue] = work;
  const Dim m = steppe::product(ending_in(shape, 1, {}));
  if (!operand.uses_tensor_cores() || weight.rank() != 2 || !repays_packing(weight, m)) return {};
  Builder& b = builder_of(x);
  const Value rows = plain_reshape(x, {m, x.dim(-1)});
  // Packing gathers along K, so a run first has a transposing kernel put that axis innermost.
  const Value columns = b.transpose(weight->is_constant ? weight : stored_in_order(weight, {1, 0}), {1, 0});
  const Value one_tap = plain_reshape(columns, {weight.dim(1), 1, 1, weight.dim(0)});
  const bool gives_codes = suits_codes(work, 1);
  const Value packed =
      b.add(prim::PackedMatMul{product.is_convolution, gives_codes}, {rows, pack_weight(one_tap, operand, gives_codes)},
            sum_type(x, weight), {m, weight.dim(1)});
  return plain_reshape(packed, shape);
}

}  // namespace steppe::cuda::sm90
