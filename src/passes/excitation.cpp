// A squeeze-and-excitation block pools a picture, takes the means through two small products, and scales the picture's
// channels by the results.
#include "passes/convolutions.h"
#include "passes/quantized_weights.h"

namespace steppe {
namespace {

/// Each of the squeeze's results reads all the sums. Up to this many, they read no more than the picture has.
constexpr std::int64_t kMaxSqueezed = prim::TileSums::kSlotSide * prim::TileSums::kSlotSide;
/// Only the general matrix kernel computes an operand. It keeps up with the others where a narrow product waits for
/// memory. Where the product is deep, a few rows would take it a second launch.
constexpr std::int64_t kMaxScaledOutputs = 128;
constexpr std::int64_t kMaxScaledBytes = 1024;

/// Multiplies the sums of tiles by the weight as it adds them up. Only reshapes, casts and a scale may lie between.
Value squeeze_sums(Rewriter& r, Value conv) {
  if (!is_pointwise(conv) || conv.dim(-1).offset() > kMaxSqueezed) return {};
  Values absorbed;
  Values scalings;
  Value x = conv->inputs[prim::Conv::kX];
  const Dim channels = x.dim(-1);
  for (;; x = x->inputs[0]) {
    const bool scales = (x->is_map(MapOp::kDiv) || x->is_map(MapOp::kMul)) && x->inputs[1].size() == 1;
    const bool is_passed = scales || x->is<prim::Reshape>() || (x->is_map(MapOp::kCast) && is_float(x.dtype()));
    if (!r.only_user(x)) return {};
    absorbed.push_back(x);
    if (!is_passed) break;
    if (scales) scalings.push_back(x);
  }
  const auto* reduce = x->as<prim::Reduce>();
  if (reduce == nullptr || !x->inputs[0]->is<prim::TileSums>() || x.dim(-1) != channels) return {};

  r.absorb(absorbed);
  Builder& b = r.builder();
  const Value sums = r[x->inputs[0]];
  const Value weight = b.cast(r[conv->inputs[prim::Conv::kWeight]], DType::kFloat32);
  const Values factors{plain_reshape(sums, {sums.dim(0), 1, sums.dim(1), channels}),
                       plain_reshape(weight, {1, conv.dim(-1), 1, channels})};
  const Value terms =
      b.add(prim::Map{MapOp::kMul}, factors, DType::kFloat32, {sums.dim(0), conv.dim(-1), sums.dim(1), channels});
  Value result = b.reduce(MapOp::kAdd, terms, {2, 3});
  for (const Value scaling : scalings)
    result =
        b.map(scaling->as<prim::Map>()->op, {result, b.reshape(b.cast(r[scaling->inputs[1]], DType::kFloat32), {})});
  return plain_reshape(b.cast(result, conv.dtype()), conv.shape());
}

Value scale_as_loaded(Rewriter& r, Value conv) {
  if (!keeps_pixels(conv)) return {};
  const Value x = conv->inputs[prim::Conv::kX];
  if (!x->is_map(MapOp::kMul) || !r.only_user(x) || is_dequantized(x)) return {};
  const auto is_scales = [&](Value factor) {
    return !factor->is_constant && factor.dim(-1) == x.dim(-1) && factor.size() == x.dim(0) * x.dim(-1) &&
           factor.shape() != x.shape();
  };
  const Accelerator& gpu = *r.target().accelerator;
  const std::int64_t bytes = x.dim(-1).offset() * size_of(gpu.operand_dtype(x.dtype(), r.precision()));
  if (std::ranges::none_of(x->inputs, is_scales) || bytes > kMaxScaledBytes ||
      conv.dim(-1).offset() > kMaxScaledOutputs)
    return {};
  Builder& b = r.builder();
  const Value weight = plain_reshape(r[conv->inputs[prim::Conv::kWeight]], {conv.dim(-1), x.dim(-1)});
  return b.add(prim::MatMul{.is_convolution = true, .computes_a = true}, {r[x], b.transpose(weight, {1, 0})},
               conv.dtype(), conv.shape());
}

}  // namespace

std::unique_ptr<Graph> squeeze_tile_sums(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) { return squeeze_sums(r, value); });
}

std::unique_ptr<Graph> scale_on_load(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) { return scale_as_loaded(r, value); });
}

}  // namespace steppe
