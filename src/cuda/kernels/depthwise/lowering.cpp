#include "cuda/kernels/depthwise/lowering.h"

#include <algorithm>

#include "cuda/kernels/depthwise/pooled_stem.h"
#include "ir/plain_views.h"

namespace steppe::cuda::depthwise {
namespace {

/// A thread keeps its filters in registers, and spells out its windows.
constexpr std::int64_t kMaxTaps = 25;
constexpr std::int64_t kMaxTapsOnAxis = 7;
constexpr std::int64_t kMaxStep = 2;
constexpr std::int64_t kMaxPad = 1 << 16;
constexpr std::int64_t kMaxSampled = 1 << 14;
constexpr std::int64_t kMaxChannels = 1 << 16;
/// A picture with fewer channels would leave most of a chunk's threads idle.
constexpr std::int64_t kMinChannels = 16;
/// A shallower convolution gains nothing from the tensor cores, and stays exact.
constexpr std::int64_t kMinDepth = 9;

bool is_small(const prim::Window& window) {
  const auto is_far = [](const Dim& pad) { return pad.is_constant() && std::abs(pad.offset()) > kMaxPad; };
  return window.taps.size() == 2 && std::ranges::max(window.taps) <= kMaxTapsOnAxis &&
         std::ranges::max(window.strides) <= kMaxStep && std::ranges::max(window.dilations) <= kMaxStep &&
         std::ranges::none_of(window.before, is_far);
}

/// Whether ldmatrix can read the convolution's windows from a patch of x.
bool suits_patch(const ProblemShape& shape, const prim::Window& window) {
  if (!shape.operand->uses_tensor_cores() || shape.conv.dilations != Pair{1, 1}) return false;
  if (!shape.is_stem())
    return shape.conv == WindowShape() && window.before == Shape{0, 0} && window.after == Shape{0, 0};
  return shape.x_channels <= DepthwiseLayout::kStemChannels &&
         shape.conv.strides[1] * shape.patch_pixel_bytes() % kVectorBytes == 0;
}

/// The problem at a few of the sizes that a run may have.
std::vector<ProblemShape> samples_of(ProblemShape shape, const Shape& result, const Shape& inner) {
  struct Size {
    std::int64_t batch;
    std::int64_t side;
  };
  const auto nearest = [](std::int64_t wanted, const Dim& extent) {
    const Range range = extent.range();
    return static_cast<int>(std::clamp<std::int64_t>(std::clamp(wanted, range.low, range.high), 1, kMaxSampled));
  };
  std::vector<ProblemShape> samples;
  for (const Size size : {Size{1, 32}, Size{4, 256}, Size{16, 64}, Size{128, 8}}) {
    shape.batch = nearest(size.batch, result[0]);
    for (int axis = 0; axis < 2; ++axis) {
      shape.extents.at(axis) = nearest(size.side, result[axis + 1]);
      shape.inner_extents.at(axis) =
          nearest(std::int64_t{shape.extents.at(axis)} * shape.window.strides.at(axis), inner[axis + 1]);
    }
    samples.push_back(shape);
  }
  return samples;
}

/// From [output, taps..., channel] to the order in which threads read their fragments: [chunk, step, half, lane,
/// vector]. The outputs are permuted so that a thread's sums are eight neighbours.
Value pack_weight(Value weight, const ProblemShape& shape) {
  Builder& b = builder_of(weight);
  const OperandTraits& operand = *shape.operand;
  if (shape.is_stem()) weight = pad_rows_to_multiple(weight, DepthwiseLayout::kStemChannels);
  const Value rows = plain_reshape(weight, {weight.dim(0), weight.dim(1), weight.dim(2) * weight.dim(3)});
  const Shape missing{shape.chunks() * DepthwiseLayout::kChunk - shape.channels, 0,
                      shape.steps() * kMmaKBytes / operand.bytes() - rows.dim(2)};
  Value padded = plain_pad(rows, {0, 0, 0}, missing, b.scalar(weight.dtype(), 0));
  if (operand.rounding) padded = b.map(*operand.rounding, {padded});
  enum Axis : std::uint8_t { kChunk, kColumnPair, kHalf, kInstruction, kColumn, kStep, kRegister, kThread, kElement };
  const Shape split{shape.chunks(), 4, 2, 2, 2, shape.conv.taps[0] * shape.steps(), 2, 4, 4 / operand.bytes()};
  const Value ordered = b.transpose(plain_reshape(padded, split), {kChunk, kStep, kHalf, kColumnPair, kColumn, kThread,
                                                                   kInstruction, kRegister, kElement});
  const Shape flat{shape.chunks(), shape.chunk_weight_bytes() / operand.bytes()};
  return b.add(prim::Stored{}, {plain_reshape(ordered, flat)}, weight.dtype(), flat);
}

}  // namespace

Value lower(const DepthwiseWork& work, const Card& card) {
  prim::Depthwise primitive = work.primitive;
  const Value inner = primitive.conv ? work.inner : work.x;
  const std::int64_t channels = work.shape.back().constant().value_or(0);
  if (!card.multiplies(work.x.dtype()) || channels < kMinChannels || channels > kMaxChannels ||
      !is_small(primitive.window))
    return {};
  const OperandTraits& operand = card.operand(work.x.dtype(), work.precision);
  ProblemShape shape{.window = WindowShape::of(primitive.window),
                     .channels = static_cast<int>(channels),
                     .element_bytes = operand.bytes()};
  if (shape.window.tap_count() > kMaxTaps || work.shape[1] == 1 || work.shape[2] == 1) return {};
  if (primitive.conv) {
    if (!is_small(*primitive.conv) || work.x.dim(-1).range().high > kMaxChannels) return {};
    shape.operand = &operand;
    shape.conv = WindowShape::of(*primitive.conv);
    shape.x_channels = static_cast<int>(work.x.dim(-1).offset());
    primitive.pools_in_registers = suits_pooled_stem(work, operand);
    if (shape.conv.tap_count() * shape.x_channels < kMinDepth ||
        (!primitive.pools_in_registers && !suits_patch(shape, *primitive.conv)))
      return {};
  }
  if (!primitive.pools_in_registers && !repays_fusion(samples_of(shape, work.shape, inner.shape()), card)) return {};

  Builder& b = builder_of(work.x);
  Values operands{work.x, b.scalar(DType::kFloat32, 0)};
  if (!primitive.takes_max) {
    const Value filters = plain_reshape(b.cast(work.filters, DType::kFloat32), {channels, shape.window.tap_count()});
    operands[prim::Depthwise::kFilters] = stored_in_order(b.transpose(filters, {1, 0}), {0, 1});
  }
  if (primitive.conv) {
    operands.push_back(primitive.pools_in_registers ? pack_pooled_stem(work, operand)
                                                    : pack_weight(work.weight, shape));
    operands.push_back(inner);
  }
  return b.add(primitive, operands, inner.dtype(), work.shape);
}

}  // namespace steppe::cuda::depthwise
