// QOperator and dynamic files scale a product's integer sums, where a QDQ file scales its operands. The passes that
// merge and fuse products know only the second form.
#include <optional>

#include "passes/convolutions.h"
#include "passes/rewriter.h"

namespace steppe {
namespace {

bool is_centred_bytes(Value x) {
  x = base_of(x);
  if (x->is_map(MapOp::kSub)) {
    const Value zero_point = base_of(x->inputs[1]);
    const bool is_widened = zero_point->is_map(MapOp::kCast) && is_byte(zero_point->inputs[0].dtype());
    if (!is_widened && !zero_point->is_constant) return false;
    x = base_of(x->inputs[0]);
  }
  return x->is_map(MapOp::kCast) && is_byte(x->inputs[0].dtype());
}

bool multiplies_by_weight(Value value) {
  return (value->is<prim::Conv>() || (value->is<prim::MatMul>() && value->inputs[1].rank() == 2)) &&
         value.dtype() == DType::kInt32 && is_centred_bytes(value->inputs[0]) && value->inputs[1]->is_constant &&
         is_centred_bytes(value->inputs[1]);
}

/// A scale as one number that a run computes, times a constant. Either may be missing.
struct Factors {
  Value dynamic;
  Value constant;
};

std::optional<Factors> factors_of(Value scale) {
  if (scale.size() != scale.dim(-1)) return std::nullopt;
  if (scale->is_constant) return Factors{.constant = scale};
  const Value base = base_of(scale);
  for (int side = 0; base->is_map(MapOp::kMul) && side < 2; ++side) {
    const Value constant = base->inputs[1 - side];
    const bool keeps_order =
        base == scale || base.size() == 1 || (scale->is<prim::Reshape>() && scale->inputs[0] == base);
    if (base->inputs[side].size() == 1 && constant->is_constant && keeps_order)
      return Factors{base->inputs[side], constant};
  }
  return scale.size() == 1 ? std::optional(Factors{.dynamic = scale}) : std::nullopt;
}

Value scale_operands_of(Rewriter& r, Value map, int side) {
  const Value real = map->inputs[side];
  if (!real->is_map(MapOp::kCast) || real.shape() != map.shape() || !r.only_user(real)) return {};
  const Value sums = real->inputs[0];
  const bool has_bias = sums->is_map(MapOp::kAdd) && is_per_channel(sums->inputs[1]);
  const Value product = has_bias ? sums->inputs[0] : sums;
  if (!multiplies_by_weight(product) || product.shape() != map.shape() || !r.only_user(product) || !r.only_user(sums))
    return {};
  const auto factors = factors_of(map->inputs[1 - side]);
  if (!factors) return {};

  Builder& b = r.builder();
  r.absorb({product, sums, real});
  Value x = b.cast(r[product->inputs[0]], DType::kFloat32);
  Value weight = b.cast(r[product->inputs[1]], DType::kFloat32);
  if (factors->dynamic) x = x * b.reshape(r[factors->dynamic], {});
  if (factors->constant) {
    Shape along_outputs(weight.rank(), 1);
    (product->is<prim::Conv>() ? along_outputs.front() : along_outputs.back()) = factors->constant.size();
    weight = weight * b.reshape(r[factors->constant], along_outputs);
  }
  const Value result = b.add(product->primitive, {x, weight}, DType::kFloat32, product.shape());
  return has_bias ? result + b.cast(r[sums->inputs[1]], DType::kFloat32) * r[map->inputs[1 - side]] : result;
}

}  // namespace

std::unique_ptr<Graph> scale_operands(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) {
    if (!value->is_map(MapOp::kMul) || value.dtype() != DType::kFloat32 || value.rank() < 2) return Value();
    const Value scaled = scale_operands_of(r, value, 0);
    return scaled ? scaled : scale_operands_of(r, value, 1);
  });
}

}  // namespace steppe
