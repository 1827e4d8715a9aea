#include "passes/rewriter.h"

#include <algorithm>

namespace steppe {

Rewriter::Rewriter(const Graph& from, const Target& target)
    : from_(from),
      target_(target),
      users_(users_of(from)),
      is_output_(from.nodes.size()),
      replacements_(from.nodes.size()),
      is_replaced_(from.nodes.size()) {
  for (const Value output : from.outputs) is_output_[output->id] = true;
  to_->input_names = from.input_names;
  to_->sources = from.sources;
  to_->unfused_attention = from.unfused_attention;
  to_->float_layers = from.float_layers;
  to_->input_symbols = from.input_symbols;
  to_->symbol_count = from.symbol_count;
  to_->multiplies_codes = from.multiplies_codes;
  to_->is_partial = from.is_partial;
}

std::unique_ptr<Graph> Rewriter::apply(const Rule& rule) {
  const std::vector<bool> live = live_nodes(from_);
  for (const Node& node : from_.nodes) {
    if (!live[node.id] || is_replaced_[node.id]) continue;
    sources_ = node.sources;
    builder_.set_sources(sources_);
    const Value ruled = rule(Value(&node));
    if (is_replaced_[node.id]) continue;
    Value& replacement = replacements_[node.id] = ruled;
    if (replacement) {
      replacement = builder_.relabel(replacement, definitions_(node.shape));
      builder_.credit(replacement);
      continue;
    }
    Values inputs;
    for (const Value input : node.inputs) inputs.push_back((*this)[input]);
    Primitive primitive = definitions_(node.primitive);
    if (const auto* check = std::get_if<prim::Check>(&primitive); check != nullptr && check->condition == 1) continue;
    replacement = builder_.add(std::move(primitive), std::move(inputs), node.dtype, definitions_(node.shape),
                               definitions_(node.elements));
  }
  for (const Value input : from_.inputs) to_->inputs.push_back((*this)[input]);
  for (const Value output : from_.outputs) to_->outputs.push_back((*this)[output]);
  return std::move(to_);
}

Value Rewriter::copy_constant(Value old) {
  if ((*this)[old]) return (*this)[old];
  Values inputs;
  for (const Value input : old->inputs) inputs.push_back(copy_constant(input));
  return builder_.add(old->primitive, std::move(inputs), old.dtype(), old.shape(), old->elements);
}

void Rewriter::replace(Value old, Value replacement) {
  replacements_[old->id] = replacement;
  is_replaced_[old->id] = true;
}

Value Rewriter::only_user(Value old) const {
  return users(old).size() == 1 && !is_output_[old->id] && users(old)[0]->scope == old->scope ? users(old)[0] : Value();
}

void Rewriter::absorb(const Values& old) {
  for (const Value value : old) {
    for (const int source : value->sources) {
      if (std::find(sources_.begin(), sources_.end(), source) == sources_.end()) sources_.push_back(source);
    }
  }
  builder_.set_sources(sources_);
}

}  // namespace steppe
