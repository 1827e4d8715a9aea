#include "passes/convolutions.h"

#include <algorithm>

namespace steppe {

bool is_layer(Value value) {
  return value->is<prim::Conv>() && !value->is_constant && value->inputs[prim::Conv::kWeight]->is_constant &&
         is_float(value->inputs[prim::Conv::kWeight].dtype());
}

bool is_pointwise(Value value) {
  if (!is_layer(value)) return false;
  const auto& [window, groups] = *value->as<prim::Conv>();
  const Shape none(window.taps.size(), 0);
  return groups == 1 && std::ranges::max(window.taps) == 1 && window.before == none && window.after == none;
}

bool keeps_pixels(Value x) { return is_pointwise(x) && std::ranges::max(x->as<prim::Conv>()->window.strides) == 1; }

bool is_per_channel(Value value) { return value->is_constant && (value.rank() == 0 || value.size() == value.dim(-1)); }

bool have_one_precision(const Rewriter& r, const Values& values) {
  return std::ranges::all_of(values,
                             [&](Value value) { return r.target().precision_of(value->sources) == r.precision(); });
}

std::optional<Values> chain_to(Value last, const Rewriter& r, const Graph& graph) {
  constexpr std::size_t kMaxMaps = 24;
  Values chain{last};
  for (std::size_t i = 0; i < chain.size(); ++i) {
    const Value member = chain[i];
    if (chain.size() > kMaxMaps || !is_float(member.dtype()) || member.shape() != last.shape() ||
        member->scope != last->scope)
      return std::nullopt;
    if (!member->is<prim::Map>()) continue;
    for (const Value input : member->inputs) {
      if (!is_per_channel(input) && std::ranges::count(chain, input) == 0) chain.push_back(input);
    }
  }
  std::ranges::sort(chain, {}, [](Value member) { return member->id; });
  const auto is_member = [&](Value value) { return std::ranges::count(chain, value) != 0; };
  const auto is_private = [&](Value member) {
    return member == last ||
           (std::ranges::all_of(r.users(member), is_member) && std::ranges::count(graph.outputs, member) == 0);
  };
  const bool has_one_anchor = is_anchor(chain[0]) && std::all_of(chain.begin() + 1, chain.end(),
                                                                 [](Value member) { return member->is<prim::Map>(); });
  return has_one_anchor && std::ranges::all_of(chain, is_private) ? std::optional(chain) : std::nullopt;
}

}  // namespace steppe
