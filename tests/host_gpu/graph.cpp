// Graphs of kernels and copies. They run in the order that the nodes were added, and the access checks report a missing
// edge.
#include "graph.h"

#include "capture.h"
#include "launch.h"
#include "stream.h"

namespace steppe::host_gpu {
namespace {

struct Graph;

struct Node {
  struct Edge {
    std::size_t from;
    bool is_programmatic;
  };
  CUgraphNode handle = nullptr;
  Grid grid;
  std::vector<Edge> edges;
  /// For a conditional node. An instance has copies of the bodies, made when it was.
  CUgraphConditionalHandle condition = 0;
  std::vector<CUgraph> body_handles;
  std::vector<Graph> bodies;
  /// For a node that is neither of those.
  std::function<void()> work;

  bool is_kernel() const { return condition == 0 && !work; }
};

/// Its callback runs under the emulator's lock, so one that calls the driver, which CUDA forbids, hangs.
using UserObjects = Handles<CUuserObject, void>;

struct Graph : std::vector<Node> {
  /// An instance and a queued launch are copies, and so keep these too.
  std::vector<std::shared_ptr<void>> user_objects;
};
using Graphs = Handles<CUgraph, Graph>;
using Instances = Handles<CUgraphExec, Graph>;

struct NodePlace {
  CUgraph graph;
  std::size_t index;
};
using Nodes = Handles<CUgraphNode, NodePlace>;

using Conditions = Handles<CUgraphConditionalHandle, bool>;

Graph with_bodies(Graph graph) {
  for (Node& node : graph) {
    for (CUgraph body : node.body_handles) node.bodies.push_back(with_bodies(*Graphs::find(body)));
  }
  return graph;
}

Node* find_node(Graph& graph, CUgraphNode handle) {
  for (Node& node : graph) {
    if (node.handle == handle) return &node;
    for (Graph& body : node.bodies) {
      if (Node* found = find_node(body, handle)) return found;
    }
  }
  return nullptr;
}

void add_edge(CUgraph graph, CUgraphNode from, CUgraphNode to, bool is_programmatic) {
  const NodePlace& source = *Nodes::find(from);
  const NodePlace& target = *Nodes::find(to);
  require(source.graph == graph && target.graph == graph, "the node belongs to another graph");
  require(source.index < target.index, "edges to an earlier node are not emulated");
  Node& node = (*Graphs::find(graph))[target.index];
  require(!is_programmatic || (node.is_kernel() && (*Graphs::find(graph))[source.index].is_kernel()),
          "a programmatic edge joins two kernels");
  require(!is_programmatic || node.grid.chip->capability >= 90, "{} has no programmatic edges", node.grid.chip->name);
  for (const Node::Edge& edge : node.edges) require(edge.from != source.index, "the edge exists already");
  node.edges.push_back({source.index, is_programmatic});
}

Node& add_node(CUgraph handle, const CUgraphNode* dependencies, std::size_t count, Node node) {
  Graph& graph = *Graphs::find(handle);
  Node& added = graph.emplace_back(std::move(node));
  added.handle = Nodes::add(std::make_shared<NodePlace>(NodePlace{handle, graph.size() - 1}));
  for (std::size_t i = 0; i < count; ++i) add_edge(handle, dependencies[i], added.handle, /*is_programmatic=*/false);
  return added;
}

/// What is known to have ended, by the index of its node.
using Ended = std::vector<bool>;

void merge(Ended& into, const Ended& more) {
  for (std::size_t i = 0; i < more.size(); ++i) into[i] = into[i] || more[i];
}

void run_graph(const Graph& graph) {
  struct Record {
    Serial serial;
    Ended at_trigger;
    Ended at_end;
  };
  std::vector<Record> records;
  const auto unfinished = [&](const Ended& ended) {
    Overlap::Launches launches;
    for (std::size_t i = 0; i < ended.size(); ++i) {
      if (!ended[i]) launches[records[i].serial] = graph[i].grid.name;
    }
    return launches;
  };
  for (const Node& node : graph) {
    Ended at_start(records.size());
    Ended after_wait(records.size());
    for (const Node::Edge& edge : node.edges) {
      const Record& before = records[edge.from];
      merge(at_start, edge.is_programmatic ? before.at_trigger : before.at_end);
      merge(after_wait, before.at_end);
    }
    for (std::size_t i = 0; i < records.size(); ++i)
      require(at_start[i] || !graph[i].work, "a node starts before an earlier copy has ended");
    if (!node.is_kernel()) {
      require(unfinished(at_start).empty(), "a branch or a copy starts before all earlier nodes have ended");
      node.work ? node.work() : run_graph(node.bodies[*Conditions::find(node.condition) ? 0 : 1]);
      records.push_back({{}, after_wait, after_wait});
      records.back().at_end.push_back(true);
      continue;
    }
    const Outcome outcome = run_or_refuse(node.grid, {unfinished(at_start), unfinished(after_wait)});
    records.push_back({outcome.serial, outcome.triggered_early ? at_start : after_wait, after_wait});
    records.back().at_end.push_back(true);
  }
}

}  // namespace

CUgraph create_graph() { return Graphs::add(std::make_shared<Graph>()); }

void destroy_graph(CUgraph graph) {
  for (const Node& node : *Graphs::find(graph)) Nodes::remove(node.handle);
  Graphs::remove(graph);
}

CUgraphNode add_work_node(CUgraph graph, const std::vector<CUgraphNode>& dependencies, std::function<void()> work) {
  return add_node(graph, dependencies.data(), dependencies.size(), {.work = std::move(work)}).handle;
}

std::vector<CUgraphNode> leaves_of(CUgraph handle) {
  const Graph& graph = *Graphs::find(handle);
  std::vector<CUgraphNode> leaves;
  for (const Node& node : graph) {
    for (const Node::Edge& edge : node.edges) std::erase(leaves, graph[edge.from].handle);
    leaves.push_back(node.handle);
  }
  return leaves;
}

void set_condition(unsigned long long handle, bool holds) { *Conditions::find(handle) = holds; }

}  // namespace steppe::host_gpu

using namespace steppe::host_gpu;

CUresult cuGraphCreate(CUgraph* graph, unsigned /*flags*/) {
  return call([&] { *graph = create_graph(); });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return call([&] {
    require_capture_allows("cuGraphDestroy");
    destroy_graph(graph);
  });
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned references,
                            unsigned flags) {
  return call([&] {
    require(flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, "a user object needs CU_USER_OBJECT_NO_DESTRUCTOR_SYNC");
    require(references == 1, "only one reference is emulated");
    *object = UserObjects::add(std::shared_ptr<void>(pointer, destroy));
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) {
  return call([&] { UserObjects::remove(object); });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/, unsigned flags) {
  return call([&] {
    Graphs::find(graph)->user_objects.push_back(UserObjects::find(object));
    if (flags == CU_GRAPH_USER_OBJECT_MOVE) UserObjects::remove(object);
  });
}

CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph handle, const CUgraphNode* dependencies, std::size_t count,
                              const CUDA_KERNEL_NODE_PARAMS* launch) {
  return call([&] { *node = add_node(handle, dependencies, count, {.grid = make_grid(*launch)}).handle; });
}

CUresult cuGraphConditionalHandleCreate(CUgraphConditionalHandle* handle, CUgraph graph, CUcontext /*context*/,
                                        unsigned /*value*/, unsigned /*flags*/) {
  return call([&] {
    Graphs::find(graph);
    *handle = Conditions::add(std::make_shared<bool>());
  });
}

CUresult cuGraphAddNode_v2(CUgraphNode* node, CUgraph handle, const CUgraphNode* dependencies,
                           const CUgraphEdgeData* edges, std::size_t count, CUgraphNodeParams* parameters) {
  return call([&] {
    require(parameters->type == CU_GRAPH_NODE_TYPE_CONDITIONAL && parameters->conditional.size == 2 && edges == nullptr,
            "the node is not emulated");
    Node& added =
        add_node(handle, dependencies, count,
                 {.condition = parameters->conditional.handle, .body_handles = {create_graph(), create_graph()}});
    parameters->conditional.phGraph_out = added.body_handles.data();
    *node = added.handle;
  });
}

CUresult cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode* from, const CUgraphNode* to,
                                   const CUgraphEdgeData* edges, std::size_t count) {
  return call([&] {
    for (std::size_t i = 0; i < count; ++i) {
      const CUgraphEdgeData edge = edges ? edges[i] : CUgraphEdgeData{};
      const bool is_programmatic = edge.type == CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
      const int port = is_programmatic ? CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC : CU_GRAPH_KERNEL_NODE_PORT_DEFAULT;
      require(edge.from_port == port && edge.to_port == 0, "the edge's ports do not suit its type");
      add_edge(graph, from[i], to[i], is_programmatic);
    }
  });
}

CUresult cuGraphKernelNodeSetAttribute(CUgraphNode node, CUkernelNodeAttrID attribute,
                                       const CUkernelNodeAttrValue* value) {
  return call([&] {
    if (attribute == CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      require_launch_carveouts();
      return;
    }
    require(attribute == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, "the node attribute is not emulated");
    const NodePlace& place = *Nodes::find(node);
    set_cluster((*Graphs::find(place.graph))[place.index].grid,
                {value->clusterDim.x, value->clusterDim.y, value->clusterDim.z});
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* instance, CUgraph graph, unsigned long long /*flags*/) {
  return call([&] {
    require_capture_allows("cuGraphInstantiateWithFlags");
    current_device();
    *instance = Instances::add(std::make_shared<Graph>(with_bodies(*Graphs::find(graph))));
  });
}

// The node's own graph must still exist.
CUresult cuGraphExecKernelNodeSetParams(CUgraphExec instance, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS* launch) {
  return call([&] {
    Nodes::find(node);
    Node* found = find_node(*Instances::find(instance), node);
    require(found != nullptr, "the node belongs to another graph");
    Grid grid = make_grid(*launch);
    if (grid.chip->capability >= 90) set_cluster(grid, found->grid.cluster);
    found->grid = std::move(grid);
  });
}

CUresult cuGraphUpload(CUgraphExec instance, CUstream stream) {
  return call([&] {
    require_capture_allows("cuGraphUpload");
    Instances::find(instance);
    enqueue(stream, [] {});
  });
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream stream) {
  return call([&] {
    require_not_captured(stream, "cuGraphLaunch");
    enqueue(stream, [graph = *Instances::find(instance)] { run_graph(graph); });
  });
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return call([&] {
    require_capture_allows("cuGraphExecDestroy");
    Instances::remove(instance);
  });
}
