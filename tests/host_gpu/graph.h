#pragma once

#include <vector>

#include "api.h"

namespace steppe::host_gpu {

CUgraph create_graph();
void destroy_graph(CUgraph graph);
/// A node that is no kernel, such as a copy.
CUgraphNode add_work_node(CUgraph graph, const std::vector<CUgraphNode>& dependencies, std::function<void()> work);
/// The nodes that no other follows.
std::vector<CUgraphNode> leaves_of(CUgraph graph);

}  // namespace steppe::host_gpu
