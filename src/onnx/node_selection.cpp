#include "onnx/node_selection.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"

namespace steppe::onnx {
namespace {

using Nodes = std::unordered_set<const NodeProto*>;

/// Not fnmatch: names hold brackets and backslashes, which must stand for themselves.
bool matches(std::string_view pattern, std::string_view name) {
  std::size_t star = pattern.find('*');
  if (star == std::string_view::npos) return pattern == name;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  pattern.remove_prefix(star + 1);
  for (star = pattern.find('*'); star != std::string_view::npos; star = pattern.find('*')) {
    const std::size_t found = name.find(pattern.substr(0, star));
    if (found == std::string_view::npos) return false;
    name.remove_prefix(found + star);
    pattern.remove_prefix(star + 1);
  }
  return name.ends_with(pattern);
}

/// Returns whether any node passed the test.
bool add_if(const Model& model, Nodes& chosen, const std::function<bool(const NodeProto&)>& test) {
  bool found = false;
  for (const NodeProto& outer : model.graph.nodes) {
    for_each_within(outer, [&](const NodeProto& node) {
      if (!test(node)) return;
      chosen.insert(&node);
      found = true;
    });
  }
  return found;
}

[[noreturn]] void fail_as_unknown(const Model& model, std::string_view name) {
  const NodeProto* alike = nullptr;
  for (const NodeProto& outer : model.graph.nodes) {
    for_each_within(outer, [&](const NodeProto& node) {
      const bool resembles =
          node.name.find(name) != std::string::npos || std::ranges::find(node.outputs, name) != node.outputs.end();
      if (alike == nullptr && resembles && !name.empty()) alike = &node;
    });
  }
  fail(ErrorKind::kInvalidArgument, "the model has no node named {}. {}", quote(name),
       alike != nullptr ? fmt::format("Did you mean {}?", quote(alike->name)) : "steppe explain lists the names.");
}

void add_named(const Model& model, std::string_view pattern, Nodes& chosen) {
  // A name may itself hold a comma or a star.
  if (add_if(model, chosen, [&](const NodeProto& node) { return node.name == pattern; })) return;
  if (pattern.find(',') != std::string_view::npos) {
    for (const std::string& piece : split_patterns(pattern)) add_named(model, piece, chosen);
    return;
  }
  const auto is_meant = [&](const NodeProto& node) {
    return matches(pattern, node.name) || (model.function_of(node) != nullptr && pattern.starts_with(node.name + '/'));
  };
  if (!add_if(model, chosen, is_meant)) fail_as_unknown(model, pattern);
}

void collect(const GraphProto& graph, const Nodes& chosen, std::vector<PlacedNode>& placed) {
  for (const NodeProto& node : graph.nodes) {
    if (chosen.contains(&node)) {
      placed.push_back({&graph, &node});
      continue;
    }
    for (const GraphProto* subgraph : subgraphs_of(node)) collect(*subgraph, chosen, placed);
  }
}

}  // namespace

std::vector<const GraphProto*> subgraphs_of(const NodeProto& node) {
  std::vector<const GraphProto*> subgraphs;
  for (const AttributeProto& attribute : node.attributes) {
    if (const auto* subgraph = std::get_if<Subgraph>(&attribute.value)) subgraphs.push_back(subgraph->get());
  }
  return subgraphs;
}

void for_each_within(const NodeProto& node, const std::function<void(const NodeProto&)>& visit) {
  visit(node);
  for (const GraphProto* subgraph : subgraphs_of(node)) {
    for (const NodeProto& inner : subgraph->nodes) for_each_within(inner, visit);
  }
}

std::vector<std::string> split_patterns(std::string_view list) {
  std::vector<std::string> patterns;
  for (std::size_t start = 0, end = 0; end != list.size(); start = end + 1) {
    end = std::min(list.find(',', start), list.size());
    patterns.emplace_back(list.substr(start, end - start));
  }
  return patterns;
}

std::vector<PlacedNode> select_nodes(const Model& model, const std::vector<std::string>& patterns) {
  Nodes chosen;
  for (const std::string& pattern : patterns) add_named(model, pattern, chosen);
  std::vector<PlacedNode> placed;
  collect(model.graph, chosen, placed);
  return placed;
}

}  // namespace steppe::onnx
