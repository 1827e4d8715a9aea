#include "session/kept_nodes.h"

#include <algorithm>
#include <unordered_set>

#include "base/dtype.h"
#include "onnx/node_selection.h"

namespace steppe {
namespace {

std::vector<Precision> mark_named(const onnx::Model& model, const Graph& graph, const Target& target) {
  std::unordered_set<std::string_view> names;
  std::vector<std::string> callers;
  for (const onnx::PlacedNode& named : onnx::select_nodes(model, target.keep_fp32)) {
    onnx::for_each_within(*named.node, [&](const onnx::NodeProto& node) {
      names.insert(node.name);
      if (model.function_of(node) != nullptr) callers.push_back(node.name + '/');
    });
  }
  std::vector<Precision> precisions;
  for (const Source& source : graph.sources) {
    const auto calls = [&](const std::string& prefix) { return source.name.starts_with(prefix); };
    const bool is_kept = names.contains(source.name) || std::ranges::any_of(callers, calls);
    precisions.push_back(is_kept ? Precision::kFp32 : target.precision);
  }
  return precisions;
}

void keep_range_downstream(const Graph& graph, const Target& target, std::vector<Precision>& precisions) {
  std::vector<bool> has_overflowed;
  for (std::size_t source = 0; source < graph.sources.size(); ++source) {
    has_overflowed.push_back(std::ranges::count(target.overflowed, graph.sources[source].name) > 0);
    if (has_overflowed[source] && precisions[source] != Precision::kFp32) precisions[source] = Precision::kTf32;
  }
  std::vector<bool> is_wide(graph.nodes.size());
  for (const Node& node : graph.nodes) {
    if (node.is_constant || node.inputs.empty() || !is_float(node.dtype)) continue;
    const bool reads_wide = std::ranges::any_of(node.inputs, [&](Value input) { return is_wide[input->id]; });
    is_wide[node.id] = reads_wide && !node.is<prim::Conv, prim::MatMul>();
    for (const int source : node.sources) {
      if (precisions[source] == Precision::kFp32 || has_overflowed[source]) {
        is_wide[node.id] = true;
      } else if (reads_wide) {
        precisions[source] = Precision::kTf32;
      }
    }
  }
}

}  // namespace

std::vector<Precision> source_precisions(const onnx::Model& model, const Graph& graph, const Target& target) {
  if (target.keep_fp32.empty() && target.overflowed.empty()) return {};
  std::vector<Precision> precisions = mark_named(model, graph, target);
  if (target.precision == Precision::kFp16) keep_range_downstream(graph, target, precisions);
  return precisions;
}

}  // namespace steppe
