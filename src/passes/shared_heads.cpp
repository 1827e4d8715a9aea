// A detector applies one head to each level of its pyramid, and joins the results. Where the head ends in a pointwise
// convolution, joining its inputs instead leaves one convolution for all levels. Their kernels write them in place.
#include <algorithm>
#include <unordered_map>

#include "passes/convolutions.h"

namespace steppe {
namespace {

/// Heads of this many channels in all share one narrow tile, and so one reading of their input.
constexpr std::int64_t kMaxSharedChannels = 32;
constexpr std::int64_t kHeadChannelMultiple = 4;

/// A Concat of one pointwise convolution's results for several inputs.
struct Head {
  Value concat;
  Value weight;
  Value bias;
  Values inputs;
  /// From the convolutions to the Concat.
  Values nodes;
};

std::optional<Head> as_head(const Rewriter& r, Value concat) {
  if (!concat->is<prim::Concat>() || concat->is_constant) return std::nullopt;
  const Shape& shape = concat.shape();
  const Dim images = product(Shape(shape.begin(), shape.begin() + concat->as<prim::Concat>()->axis));
  Head head{concat};
  for (Value x : concat->inputs) {
    const auto step_back = [&] {
      head.nodes.push_back(x);
      x = x->inputs[0];
    };
    if (!x->is<prim::Reshape>()) return std::nullopt;
    while (x->is<prim::Reshape>()) step_back();
    const Value bias = x->is_map(MapOp::kAdd) ? x->inputs[1] : Value();
    if (bias && (!bias->is_constant || bias.size() != x.dim(-1) || bias.dim(-1) != x.dim(-1) ||
                 x->inputs[0].shape() != x.shape()))
      return std::nullopt;
    if (bias) step_back();
    if (!keeps_pixels(x) || x.dim(0) != images) return std::nullopt;
    const Value weight = x->inputs[prim::Conv::kWeight];
    if (head.weight && (weight != head.weight || bias != head.bias)) return std::nullopt;
    head.weight = weight;
    head.bias = bias;
    step_back();
    head.inputs.push_back(x);
  }
  const auto is_private = [&](Value node) { return r.only_user(node) && node->scope == concat->scope; };
  return std::ranges::all_of(head.nodes, is_private) ? std::optional(head) : std::nullopt;
}

/// The heads that read the inputs of `head`, itself among them. None if anything else does, since an input would then
/// be stored twice.
std::vector<Head> heads_beside(const Rewriter& r, const Head& head) {
  std::vector<Head> heads;
  for (Value user : r.users(head.inputs[0])) {
    while (!user->is<prim::Concat>() && r.only_user(user)) user = r.only_user(user);
    const auto other = as_head(r, user);
    if (!other || other->inputs != head.inputs || user->scope != head.concat->scope) return {};
    heads.push_back(*other);
  }
  const auto is_theirs = [&](Value x) { return r.users(x).size() == heads.size(); };
  return std::ranges::all_of(head.inputs, is_theirs) ? heads : std::vector<Head>();
}

void merge(Rewriter& r, const std::vector<Head>& heads, std::unordered_map<Value, Value>& merged) {
  Builder& b = r.builder();
  Values rows;
  for (const Value old : heads[0].inputs) {
    const Shape& shape = r[old].shape();
    b.set_sources(old->sources);
    rows.push_back(
        plain_reshape(r[old], {shape.front(), 1, product({shape.begin() + 1, shape.end() - 1}), shape.back()}));
  }
  Values weights;
  Values biases;
  for (const Head& head : heads) {
    r.absorb({head.nodes.rbegin(), head.nodes.rend()});
    const Dim& channels = head.weight.dim(0);
    weights.push_back(plain_reshape(r.copy_constant(head.weight), {channels, 1, 1, head.weight.dim(-1)}));
    biases.push_back(head.bias ? plain_reshape(r.copy_constant(head.bias), {channels})
                               : b.known(head.concat.dtype(), {channels}, {0}));
  }
  Value weight = b.concat(weights, 0);
  Value bias = b.concat(biases, 0);
  if (heads.size() > 1) {
    bias = pad_rows_to_multiple(bias, kHeadChannelMultiple);
    weight = plain_pad(weight, Shape(4, 0), {bias.dim(0) - weight.dim(0), 0, 0, 0}, b.scalar(weight.dtype(), 0));
  }
  const Value pixels = b.concat(rows, 2);
  const prim::Conv pointwise{{{1, 1}, {1, 1}, {1, 1}, {0, 0}, {0, 0}}};
  const Value all =
      b.add(pointwise, {pixels, weight}, bias.dtype(), {pixels.dim(0), 1, pixels.dim(2), bias.dim(0)}) + bias;
  Expr start;
  for (const Head& head : heads) {
    b.set_sources(head.concat->sources);
    merged[head.concat] =
        plain_reshape(b.slice(all, 3, start, head.weight.dim(0)), r.definitions()(head.concat.shape()));
    start = start + head.weight.dim(0);
  }
}

}  // namespace

std::unique_ptr<Graph> merge_shared_heads(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  std::unordered_map<Value, Value> merged;
  return r.apply([&](Value value) {
    const auto head = merged.contains(value) ? std::nullopt : as_head(r, value);
    if (const std::vector<Head> heads = head ? heads_beside(r, *head) : std::vector<Head>(); !heads.empty()) {
      Dim channels;
      for (const Head& one : heads) channels = channels + one.weight.dim(0);
      merge(r, less_equal(channels, kMaxSharedChannels) == 1 ? heads : std::vector{*head}, merged);
    }
    return merged.contains(value) ? merged.at(value) : Value();
  });
}

}  // namespace steppe
