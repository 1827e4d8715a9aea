// Convolutions of one input with one window and one activation, as in an Inception block, are one wider convolution.
#include <algorithm>

#include "passes/convolutions.h"
#include "passes/quantized_weights.h"

namespace steppe {
namespace {

/// Each one's slice of the result is whole sectors.
constexpr std::int64_t kSectorChannels = 16;

/// The convolution and its epilogue, if a slice serves the readers of that about as well.
std::optional<Values> as_sibling(const Rewriter& r, const Graph& graph, Value conv) {
  if (!is_layer(conv) || conv->as<prim::Conv>()->groups != 1 || conv.dim(-1).offset() % kSectorChannels != 0)
    return std::nullopt;
  Value last = conv;
  while (!r.users(last).empty() && r.users(last).back()->is<prim::Map>()) last = r.users(last).back();
  // A Concat gets a copy, which must move less than the read of the input that is saved.
  const bool repays_copy = 2 * conv.dim(-1).offset() <= conv->inputs[prim::Conv::kX].dim(-1).offset();
  const auto reads_slices = [&](Value user) {
    return is_layer(user) || user->is<prim::Depthwise, prim::Scores>() || (user->is<prim::Concat>() && repays_copy);
  };
  if (std::ranges::count(graph.outputs, last) != 0 || !std::ranges::all_of(r.users(last), reads_slices))
    return std::nullopt;
  const auto chain = chain_to(last, r, graph);
  return chain && chain->front() == conv && have_one_precision(r, *chain) ? chain : std::nullopt;
}

/// A member's place in its chain, or the chain's size for a constant.
std::size_t place_of(Value value, const Values& chain) { return std::ranges::find(chain, value) - chain.begin(); }

bool are_alike(const Values& a, const Values& b) {
  const auto fields = [](Value conv) {
    const prim::Window& window = conv->as<prim::Conv>()->window;
    return std::tie(window.taps, window.strides, window.dilations, window.before, window.after, conv->scope);
  };
  const auto is_same_map = [&](Value x, Value y) {
    const auto is_same_input = [&](Value from_a, Value from_b) {
      return place_of(from_a, a) == place_of(from_b, b) && from_a.dtype() == from_b.dtype();
    };
    return x->as<prim::Map>()->op == y->as<prim::Map>()->op && x.dtype() == y.dtype() &&
           std::ranges::equal(x->inputs, y->inputs, is_same_input);
  };
  return fields(a[0]) == fields(b[0]) && std::equal(a.begin() + 1, a.end(), b.begin() + 1, b.end(), is_same_map);
}

/// The constants that one input of one member is in each of the chains, side by side.
Value joined_constants(Rewriter& r, const std::vector<Values>& chains, std::size_t member, std::size_t input) {
  Builder& b = r.builder();
  const Value first = chains[0][member]->inputs[input];
  const auto has_first = [&](const Values& chain) { return chain[member]->inputs[input] == first; };
  if (first.size() == 1 && std::ranges::all_of(chains, has_first)) return r.copy_constant(first);
  Values parts;
  for (const Values& chain : chains) {
    Shape channels(first.rank(), 1);
    channels.back() = chain[0].dim(-1);
    parts.push_back(b.expand(r.copy_constant(chain[member]->inputs[input]), channels));
  }
  return b.concat(parts, first.rank() - 1);
}

void merge(Rewriter& r, const std::vector<Values>& chains) {
  Builder& b = r.builder();
  const Values& first = chains[0];
  Values weights;
  for (const Values& chain : chains) {
    r.absorb(chain);
    weights.push_back(r.copy_constant(chain[0]->inputs[prim::Conv::kWeight]));
  }
  const Value weight = b.concat(weights, 0);
  Shape shape = first[0].shape();
  shape.back() = weight.dim(0);
  Values merged{b.add(first[0]->primitive, {r[first[0]->inputs[prim::Conv::kX]], weight}, first[0].dtype(), shape)};
  for (std::size_t member = 1; member < first.size(); ++member) {
    Values inputs;
    for (const Value input : first[member]->inputs) {
      const std::size_t place = place_of(input, first);
      inputs.push_back(place < first.size() ? merged[place] : joined_constants(r, chains, member, inputs.size()));
    }
    merged.push_back(b.add(first[member]->primitive, inputs, first[member].dtype(), shape));
  }
  // The readers of the slices do not stand for these layers.
  b.set_sources({});
  Expr start;
  for (const Values& chain : chains) {
    for (const Value member : chain) r.replace(member);
    r.replace(chain.back(), b.slice(merged.back(), first[0].rank() - 1, start, chain[0].dim(-1)));
    start = start + chain[0].dim(-1);
  }
}

}  // namespace

std::unique_ptr<Graph> merge_siblings(const Graph& graph, const Target& target) {
  Rewriter r(graph, target);
  return r.apply([&](Value value) {
    const auto first = as_sibling(r, graph, value);
    if (!first || is_dequantized(value->inputs[prim::Conv::kX])) return Value();
    std::vector<Values> chains{*first};
    for (const Value user : r.users(value->inputs[prim::Conv::kX])) {
      const auto chain = user->id > value->id ? as_sibling(r, graph, user) : std::nullopt;
      if (chain && are_alike(*first, *chain)) chains.push_back(*chain);
    }
    if (chains.size() > 1) merge(r, chains);
    return Value();
  });
}

}  // namespace steppe
