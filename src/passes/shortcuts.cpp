// A residual block that changes its width ends in the sum of two pointwise convolutions. That is one convolution of
// both inputs' channels, so the shortcut's result is neither written nor read.
#include <algorithm>
#include <optional>

#include "passes/convolutions.h"
#include "passes/quantized_weights.h"

namespace steppe {
namespace {

/// Each input's channels fill whole vectors of the joined tensor.
constexpr std::int64_t kChannelMultiple = 8;

struct Branch {
  Value conv;
  Value result;
  Value bias;
};

std::optional<Branch> as_branch(const Rewriter& r, Value result, Value sum) {
  if (r.only_user(result) != sum || result.shape() != sum.shape()) return std::nullopt;
  Branch branch{result, result};
  if (result->is_map(MapOp::kAdd)) {
    const int side = result->inputs[0]->is_constant ? 1 : 0;
    branch = {result->inputs[side], result, result->inputs[1 - side]};
    if (!is_per_channel(branch.bias) || r.only_user(branch.conv) != result) return std::nullopt;
  }
  if (!is_pointwise(branch.conv) || branch.conv.shape() != sum.shape()) return std::nullopt;
  const Value x = branch.conv->inputs[prim::Conv::kX];
  return x.dim(-1).offset() % kChannelMultiple == 0 && !is_dequantized(x) ? std::optional(branch) : std::nullopt;
}

/// The pixels that a strided convolution reads.
Value sampled_input(Rewriter& r, Value conv) {
  Value x = r[conv->inputs[prim::Conv::kX]];
  const std::vector<std::int64_t>& strides = conv->as<prim::Conv>()->window.strides;
  r.builder().set_sources(conv->sources);
  for (int axis = 1; axis < x.rank() - 1; ++axis) {
    if (strides[axis - 1] != 1) x = r.builder().slice(x, axis, 0, conv.dim(axis), strides[axis - 1]);
  }
  return x;
}

Value join(Rewriter& r, Value sum) {
  if (!sum->is_map(MapOp::kAdd) || sum->inputs[0] == sum->inputs[1]) return {};
  const auto first = as_branch(r, sum->inputs[0], sum);
  const auto second = as_branch(r, sum->inputs[1], sum);
  if (!first || !second) return {};
  const Values weights{r[first->conv->inputs[prim::Conv::kWeight]], r[second->conv->inputs[prim::Conv::kWeight]]};
  // The inputs' kernels write them side by side, but a strided input is copied. That must move less than it saves.
  const Values absorbed{first->conv, first->result, second->conv, second->result, sum};
  if ((weights[0].dim(-1) + weights[1].dim(-1)).offset() > sum.dim(-1).offset() || !have_one_precision(r, absorbed))
    return {};

  Builder& b = r.builder();
  const int channels = sum.rank() - 1;
  prim::Conv conv = *first->conv->as<prim::Conv>();
  std::ranges::fill(conv.window.strides, 1);
  const Values parts{sampled_input(r, first->conv), sampled_input(r, second->conv)};
  // The kernels that write the parts do not stand for these layers.
  b.set_sources({});
  const Value x = b.concat(parts, channels);
  r.absorb(absorbed);
  const Value product = b.add(conv, {x, b.concat(weights, channels)}, sum.dtype(), sum.shape());
  if (first->bias && second->bias) return product + (r[first->bias] + r[second->bias]);
  const Value bias = first->bias ? first->bias : second->bias;
  return bias ? product + r[bias] : product;
}

/// Whether it is the Reshape that ends a pool, and a convolution that may be joined reads it. Other readers would skip
/// the Reshape, and the joined input would get a copy of what is stored for them.
bool is_pooled_part(const Rewriter& r, Value value) {
  if (!value->is<prim::Reshape>() || !value->inputs[0]->is<prim::Reduce>()) return false;
  return std::ranges::any_of(r.users(value), [&](Value conv) {
    Value sum = is_pointwise(conv) ? r.only_user(conv) : Value();
    if (sum && sum->is_map(MapOp::kAdd) && std::ranges::any_of(sum->inputs, is_per_channel)) sum = r.only_user(sum);
    return sum && sum->is_map(MapOp::kAdd) && as_branch(r, sum->inputs[0], sum) && as_branch(r, sum->inputs[1], sum);
  });
}

}  // namespace

std::unique_ptr<Graph> join_shortcuts(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) {
    return is_pooled_part(r, value) ? r.builder().stored(plain_reshape(r[value->inputs[0]], value.shape()))
                                    : join(r, value);
  });
}

}  // namespace steppe
