// Nodes as a user names them.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "onnx/model.h"

namespace steppe::onnx {

struct PlacedNode {
  const GraphProto* graph = nullptr;
  const NodeProto* node = nullptr;
};

std::vector<const GraphProto*> subgraphs_of(const NodeProto& node);
/// Calls `visit` for `node`, and then for each node in its subgraphs, at any depth.
void for_each_within(const NodeProto& node, const std::function<void(const NodeProto&)>& visit);

/// The nodes that `patterns` name, in the file's order, less those inside a subgraph of another that they name.
/// A pattern is a name, or several with commas between, in which `*` stands for any text. A node inside a function,
/// which is called `caller/node`, stands for its caller. Fails if a name matches nothing.
STEPPE_API std::vector<PlacedNode> select_nodes(const Model& model, const std::vector<std::string>& patterns);

/// The patterns of a list with commas between.
STEPPE_API std::vector<std::string> split_patterns(std::string_view list);

}  // namespace steppe::onnx
