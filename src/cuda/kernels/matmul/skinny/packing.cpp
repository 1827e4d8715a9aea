#include "cuda/kernels/matmul/skinny/packing.h"

#include <numeric>

#include "cuda/kernels/matmul/skinny/skinny_layout.cuh"
#include "ir/plain_views.h"

namespace steppe::cuda::skinny {
namespace {

/// A smaller weight costs nothing as floats.
constexpr std::int64_t kLeastPackedWeights = 1 << 12;

/// From [k, n] to [panel, k, column], with zeros up to whole panels and `length`.
Value in_panels(Value x, const Dim& length) {
  Builder& b = builder_of(x);
  const Dim columns = round_up(x.dim(1), kPanelColumns);
  const Value padded = b.pad(x, {0, 0}, {length - x.dim(0), columns - x.dim(1)}, b.scalar(x.dtype(), 0));
  return b.transpose(b.reshape(padded, {length, floor_div(columns, kPanelColumns), kPanelColumns}), {1, 0, 2});
}

/// Stored with its axes as they are, whatever order the builder would prefer.
Value row_major(Value x) { return builder_of(x).add(prim::Stored{}, {x}, x.dtype(), x.shape()); }

/// [panel, step, round, column, thread of the quad, word of the octet]
Value packed_codes(Value codes, int bits) {
  Builder& b = builder_of(codes);
  const Dim steps = ceil_div(codes.dim(0), kQuantizedStepK);
  const Value panels = in_panels(b.stored(codes), steps * kQuantizedStepK);
  const int per_word = 32 / bits;
  const Value split = b.reshape(
      panels, {panels.dim(0), steps, kQuantizedStepK / (4 * kOctet), 4, kOctet / per_word, per_word, kPanelColumns});
  const Value ordered = b.transpose(split, {0, 1, 2, 6, 3, 4, 5});
  Value words;
  for (int i = 0; i < per_word; ++i) {
    const Value code = b.cast(b.slice(ordered, 6, i, 1), DType::kUint32);
    const int shift = i / 2 * bits + i % 2 * 16;
    const Value placed = b.map(MapOp::kShiftLeft, {code, b.scalar(DType::kUint32, shift)});
    words = words ? b.map(MapOp::kOr, {words, placed}) : placed;
  }
  return row_major(words);
}

/// [panel, block, column, scale and perhaps zero point], for whole steps.
Value packed_scales(const QuantizedWeight& weight, std::int64_t block) {
  Builder& b = builder_of(weight.scales);
  const Dim& depth = weight.scales.dim(0);
  const auto of_blocks = [&](Value x) {
    const Value firsts = b.slice(x, 0, 0, ceil_div(depth, block), block);
    return b.unsqueeze(in_panels(firsts, ceil_div(round_up(depth, kQuantizedStepK), block)), {3});
  };
  const Value scales = of_blocks(weight.scales);
  if (weight.zero_point) return row_major(scales);
  return row_major(b.select(b.equal(b.iota(2, 3, 4), b.scalar(0)), scales, of_blocks(weight.zero_points)));
}

}  // namespace

Value quantized_matmul(const MatrixWork& work, const QuantizedWeight& weight, const OperandTraits& operand) {
  const std::int64_t depth = weight.codes.dim(0).offset();
  std::int64_t block = weight.block;
  if (block == 0 || block >= depth) block = round_up(depth, kQuantizedStepK).offset();
  if (block % kQuantizedStepK != 0) block = std::gcd(block, kQuantizedStepK);
  if (!operand.uses_tensor_cores() || block < kOctet || depth < kQuantizedStepK ||
      weight.codes.size().offset() < kLeastPackedWeights)
    return {};
  Builder& b = builder_of(work.x);
  const Dim m = product(Shape(work.shape.begin(), work.shape.end() - 1));
  const Value rows = plain_pad(plain_reshape(work.x, {m, depth}), {0, 0}, {0, round_up(depth, kOctet) - depth},
                               b.scalar(work.x.dtype(), 0));
  const prim::QuantizedMatMul primitive{.bits = weight.bits,
                                        .block = block,
                                        .zero_point = weight.zero_point,
                                        .has_integer_zero_points = weight.has_integer_zero_points};
  const Values inputs{rows, packed_codes(weight.codes, weight.bits), packed_scales(weight, block)};
  return plain_reshape(b.add(primitive, inputs, work.x.dtype(), {m, work.shape.back()}), work.shape);
}

}  // namespace steppe::cuda::skinny
