#include "partition.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "onnx/obstacles.h"

namespace steppe::ort {
namespace {

/// Before this release, a fused node gets no input for a value that only its subgraphs read.
constexpr int kFirstWithCaptures = 27;

class Partitioner {
 public:
  explicit Partitioner(const OrtGraph* graph) : graph_(graph), nodes_(nodes_of(graph)) {
    for (const OrtNode* node : nodes_) {
      for (const OrtValueInfo* value : outputs_of(node)) {
        if (value != nullptr) producers_[name_of(value)] = node;
      }
    }
  }

  Partition run() {
    for (const OrtNode* node : nodes_) review(node);
    for (;;) {
      if (leave_obstacles()) continue;
      result_.groups = group();
      if (std::ranges::none_of(result_.groups, [&](const Nodes& group) { return leave_unfed(group); })) return result_;
    }
  }

 private:
  void leave(const OrtNode* node, std::string report) {
    left_.insert(node);
    result_.left.push_back(std::move(report));
  }

  void review(const OrtNode* node) {
    if (const char* provider = get(api().Node_GetEpName, node); provider != nullptr && *provider != '\0') {
      left_.insert(node);
      return;
    }
    try {
      read_node(node, /*copies_weights=*/false);
    } catch (const Error& error) {
      leave(node, fmt::format("{}: {}", describe(node), error.what()));
    }
  }

  const OrtNode* producer_of(const OrtValueInfo* value) const {
    const auto found = producers_.find(name_of(value));
    return found == producers_.end() ? nullptr : found->second;
  }

  /// The values that `members` take from the rest of the graph, constants aside.
  Values inputs_to(const Nodes& members) const {
    const std::set<const OrtNode*> inside(members.begin(), members.end());
    std::set<std::string> seen;
    Values inputs;
    for (const OrtNode* node : members) {
      for (const OrtValueInfo* value : values_read(node)) {
        if (is_constant(value) || inside.contains(producer_of(value))) continue;
        if (seen.insert(name_of(value)).second) inputs.push_back(value);
      }
    }
    return inputs;
  }

  /// The values that the rest of the graph, or its caller, takes from `members`.
  Values outputs_from(const Nodes& members) const {
    const std::set<const OrtNode*> inside(members.begin(), members.end());
    Values wanted = get_all(api().Graph_GetNumOutputs, api().Graph_GetOutputs, graph_);
    for (const OrtNode* node : nodes_) {
      if (!inside.contains(node)) std::ranges::copy(values_read(node), std::back_inserter(wanted));
    }
    std::set<std::string> seen;
    std::erase_if(wanted, [&](const OrtValueInfo* value) {
      return !inside.contains(producer_of(value)) || !seen.insert(name_of(value)).second;
    });
    return wanted;
  }

  /// Asks the importer, which alone knows what attributes and shapes it takes. Returns whether it refused anything.
  bool leave_obstacles() {
    Nodes taken = nodes_;
    std::erase_if(taken, [&](const OrtNode* node) { return left_.contains(node); });
    const Model model = read_model(graph_, taken, inputs_to(taken), outputs_from(taken), /*copies_weights=*/false);
    std::vector<onnx::Obstacle> obstacles = onnx::missing_operators(model.parsed());
    if (obstacles.empty()) obstacles = onnx::import_obstacles(model.parsed());
    for (const onnx::Obstacle& obstacle : obstacles) leave(taken[obstacle.node], obstacle.reason);
    return !obstacles.empty();
  }

  /// A node's stage is the most times that a path to it passes from Steppe to ONNX Runtime.
  std::vector<Nodes> group() const {
    std::map<const OrtNode*, int> stages;
    std::map<int, Nodes> by_stage;
    for (const OrtNode* node : nodes_) {
      int stage = 0;
      for (const OrtValueInfo* value : values_read(node)) {
        if (const OrtNode* producer = producer_of(value)) {
          stage = std::max(stage, stages[producer] + (left_.contains(node) && !left_.contains(producer) ? 1 : 0));
        }
      }
      stages[node] = stage;
      if (!left_.contains(node)) by_stage[stage].push_back(node);
    }
    std::vector<Nodes> groups;
    for (auto& [stage, members] : by_stage) {
      if (!outputs_from(members).empty()) groups.push_back(std::move(members));
    }
    return groups;
  }

  /// Leaves a node whose subgraphs need a value that this ONNX Runtime would not pass. Returns whether there was one.
  bool leave_unfed(const Nodes& members) {
    if (ort_release() >= kFirstWithCaptures) return false;
    std::set<std::string> unfed;
    for (const OrtValueInfo* value : inputs_to(members)) unfed.insert(name_of(value));
    for (const OrtNode* node : members) {
      for (const OrtValueInfo* value : inputs_of(node)) {
        if (value != nullptr) unfed.erase(name_of(value));
      }
    }
    for (const OrtNode* node : members) {
      for (const OrtValueInfo* value : captures_of(node)) {
        if (!unfed.contains(name_of(value))) continue;
        leave(node, fmt::format("{}: only a subgraph reads {}, which ONNX Runtime passes to a plugin from version 1.{}",
                                describe(node), quote(name_of(value)), kFirstWithCaptures));
        return true;
      }
    }
    return false;
  }

  const OrtGraph* graph_;
  Nodes nodes_;
  std::map<std::string, const OrtNode*> producers_;
  std::set<const OrtNode*> left_;
  Partition result_;
};

}  // namespace

Partition partition(const OrtGraph* graph) { return Partitioner(graph).run(); }

bool has_operators_of(const OrtGraph* graph, const OrtNode* node) {
  try {
    return onnx::missing_operators(read_model(graph, {node}, {}, {}, /*copies_weights=*/false).parsed()).empty();
  } catch (const Error&) {
    return false;
  }
}

}  // namespace steppe::ort
