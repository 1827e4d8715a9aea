// Makes a `prim::Depthwise` of a depthwise convolution or a max pool, where that saves a kernel beside it.
#include <algorithm>
#include <limits>
#include <optional>
#include <unordered_map>

#include "passes/convolutions.h"
#include "passes/quantized_weights.h"

namespace steppe {
namespace {

/// Windows over each channel of a picture, in the old graph.
struct ChannelWindows {
  prim::Depthwise primitive;
  Value x;
  Value filters;
  Values nodes;
};

std::optional<ChannelWindows> as_depthwise_conv(Value value) {
  if (!is_layer(value) || value.rank() != 4) return std::nullopt;
  const prim::Conv& conv = *value->as<prim::Conv>();
  const Value x = value->inputs[prim::Conv::kX];
  if (conv.groups == 1 || x.dim(-1) != conv.groups || value.dim(-1) != conv.groups || is_dequantized(x))
    return std::nullopt;
  return ChannelWindows{{.window = conv.window}, x, value->inputs[prim::Conv::kWeight], {value}};
}

/// What `Builder::pool` makes of a picture whose channels lie last.
std::optional<ChannelWindows> as_max_pool(const Rewriter& r, Value value) {
  const auto* reduce = value->as<prim::Reduce>();
  if (reduce == nullptr || reduce->op != MapOp::kMax || reduce->axes != Axes{4, 5} || value.rank() != 6)
    return std::nullopt;
  const Value taps = value->inputs[0];
  const auto* view = taps->as<prim::View>();
  if (view == nullptr || !r.only_user(taps) || view->starts != Shape(4, 0) ||
      !std::ranges::equal(view->axes, Axes{0, 1, 2, 3, 1, 2}, {}, &prim::View::Axis::source) ||
      view->axes[0].step != 1 || view->axes[3].step != 1)
    return std::nullopt;
  ChannelWindows pool{
      {.window = {.before = {0, 0}, .after = {0, 0}}, .takes_max = true}, taps->inputs[0], {}, {value, taps}};
  prim::Window& window = pool.primitive.window;
  for (const int axis : {1, 2}) {
    window.taps.push_back(taps.dim(axis + 3).constant().value_or(0));
    window.strides.push_back(view->axes[axis].step.constant().value_or(0));
    window.dilations.push_back(view->axes[axis + 3].step.constant().value_or(0));
    if (std::min({window.taps.back(), window.strides.back(), window.dilations.back()}) < 1) return std::nullopt;
  }
  if (const auto* pad = pool.x->as<prim::Pad>()) {
    const Value fill = pool.x->inputs[prim::Pad::kFill];
    const bool is_zero = uniform_constant(fill) == 0;
    if (!r.only_user(pool.x) || (!is_zero && uniform_constant(fill) != identity_of(MapOp::kMax, fill.dtype())))
      return std::nullopt;
    if (pad->before[0] != 0 || pad->before[3] != 0) return std::nullopt;
    pool.primitive.padding = is_zero ? 0 : -std::numeric_limits<float>::infinity();
    window.before = {pad->before[1], pad->before[2]};
    pool.nodes.push_back(pool.x);
    pool.x = pool.x->inputs[0];
  }
  return pool.x.dim(0) == value.dim(0) && pool.x.dim(3) == value.dim(3) ? std::optional(pool) : std::nullopt;
}

/// Offers the windows to the accelerator. `chain`, unless it is empty, leads from a convolution to their input.
Value offer(Rewriter& r, const ChannelWindows& windows, const Values& chain) {
  Values absorbed = windows.nodes;
  absorbed.insert(absorbed.end(), chain.begin(), chain.end());
  const Value x = chain.empty() ? windows.x : chain[0]->inputs[prim::Conv::kX];
  const auto is_counted = [](Value value) { return !value->counted.empty(); };
  if (is_counted(x) || std::ranges::any_of(absorbed, is_counted) || !have_one_precision(r, absorbed)) return {};

  Builder& b = r.builder();
  const Value result = windows.nodes[0];
  DepthwiseWork work{.primitive = windows.primitive,
                     .x = r[x],
                     .shape = {result.shape().begin(), result.shape().begin() + 4},
                     .precision = r.precision()};
  if (windows.filters) work.filters = r[windows.filters];
  std::unordered_map<Value, Value> inner;
  for (const Value member : chain) {
    Values inputs;
    for (const Value input : member->inputs) inputs.push_back(inner.contains(input) ? inner[input] : r[input]);
    const auto* conv = member->as<prim::Conv>();
    if (conv != nullptr) {
      work.primitive.conv = conv->window;
      work.weight = inputs[prim::Conv::kWeight];
    }
    b.set_sources(member->sources);
    work.inner = inner[member] =
        b.add(conv != nullptr ? prim::Scores{} : member->primitive, inputs, member.dtype(), member.shape());
  }
  b.set_sources(result->sources);
  const Value fused = r.target().accelerator->lower_depthwise(work);
  if (!fused) return {};
  r.absorb(windows.nodes);
  b.credit(fused);
  // A pool's readers take it without the axes of its taps.
  if (const Value user = r.only_user(result); user && user->is<prim::Reshape>() && user.shape() == fused.shape())
    r.replace(user, fused);
  return plain_reshape(fused, result.shape());
}

/// Joins windows to the convolution before them, if that is of the kind that is wanted.
std::unique_ptr<Graph> fuse_windows(const Graph& graph, const Target& target, bool wants_stem) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) {
    const auto windows = value->is<prim::Conv>() ? as_depthwise_conv(value) : as_max_pool(r, value);
    const auto chain = windows && r.only_user(windows->x) ? chain_to(windows->x, r, graph) : std::nullopt;
    if (!chain) return Value();
    const Value conv = chain->front();
    const bool suits = is_layer(conv) && conv->as<prim::Conv>()->groups == 1 && is_pointwise(conv) != wants_stem &&
                       !is_dequantized(conv->inputs[prim::Conv::kX]);
    return suits ? offer(r, *windows, *chain) : Value();
  });
}

/// The picture whose pixels a global pool adds up, before any widening, or nothing.
Value pooled_picture(Value value) {
  const auto* reduce = value->as<prim::Reduce>();
  if (reduce == nullptr || reduce->op != MapOp::kAdd || reduce->axes != Axes{1, 2} || value.rank() != 4 ||
      value.dtype() != DType::kFloat32)
    return {};
  const Value x = value->inputs[0];
  const Value picture = x->is_map(MapOp::kCast) ? x->inputs[0] : x;
  // An epilogue leaves a last cast to its readers, so the sums would have no kernel.
  const bool ends_in_widening = picture->is_map(MapOp::kCast) && !is_half(picture.dtype());
  return picture->scope == value->scope && !ends_in_widening ? picture : Value();
}

}  // namespace

std::unique_ptr<Graph> fuse_stems(const Graph& graph, const Target& target) {
  return fuse_windows(graph, target, true);
}

std::unique_ptr<Graph> fuse_pointwise(const Graph& graph, const Target& target) {
  return fuse_windows(graph, target, false);
}

std::unique_ptr<Graph> sum_tiles(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  Builder& b = r.builder();
  // For each pooled picture, the anchor whose epilogue computes it.
  std::unordered_map<Value, Value> anchors;
  const std::vector<bool> live = live_nodes(graph);
  for (const Node& node : graph.nodes) {
    const Value picture = live[node.id] ? pooled_picture(Value(&node)) : Value();
    if (const auto chain = picture ? chain_to(picture, r, graph) : std::nullopt) anchors[picture] = chain->front();
  }
  return r.apply([&](Value value) {
    if (const auto windows = as_depthwise_conv(value)) {
      const bool is_pooled = std::ranges::any_of(anchors, [&](const auto& entry) { return entry.second == value; });
      return is_pooled ? offer(r, *windows, {}) : Value();
    }
    const auto found = anchors.find(pooled_picture(value));
    const auto* layer = found != anchors.end() ? r[found->second]->as<prim::Depthwise>() : nullptr;
    if (layer == nullptr || layer->pools_in_registers) return Value();
    const Value picture = r[found->first];
    const Shape shape{picture.dim(0), prim::TileSums::slots(picture.shape()), picture.dim(3)};
    const Value sums = b.add(prim::TileSums{}, {picture}, DType::kFloat32, shape);
    return plain_reshape(b.add(prim::Reduce{MapOp::kAdd, {1}}, {sums}, DType::kFloat32, {shape[0], 1, shape[2]}),
                         value.shape());
  });
}

}  // namespace steppe
