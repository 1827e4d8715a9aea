#pragma once

#include <string>
#include <vector>

#include "graph_reader.h"

namespace steppe::ort {

struct Partition {
  /// Each becomes one session. No path between two nodes of a group leaves the group.
  std::vector<Nodes> groups;
  /// For each node that stays with ONNX Runtime, which it is and why.
  std::vector<std::string> left;
};

/// Finds all that Steppe can run of the graph, in as few groups as the other nodes allow.
Partition partition(const OrtGraph* graph);

/// Whether Steppe has every operator and type of the node and of its subgraphs.
bool has_operators_of(const OrtGraph* graph, const OrtNode* node);

}  // namespace steppe::ort
