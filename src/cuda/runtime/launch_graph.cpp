#include "cuda/runtime/launch_graph.h"

#include <cstring>

#include "cuda/runtime/stream.h"

namespace steppe::cuda {
namespace {

/// The driver copies the parameter that `argument` points to.
CUDA_KERNEL_NODE_PARAMS node_for(const KernelCall& call, void** argument) {
  const Launch& launch = call.launch;
  return {.func = call.function,
          .gridDimX = launch.grid[0],
          .gridDimY = launch.grid[1],
          .gridDimZ = launch.grid[2],
          .blockDimX = launch.block[0],
          .blockDimY = launch.block[1],
          .blockDimZ = launch.block[2],
          .sharedMemBytes = launch.shared_bytes,
          .kernelParams = argument};
}

/// With `may_overlap`, the one dependency is a kernel of the same run.
CUgraphNode add_kernel(CUgraph graph, std::span<const CUgraphNode> dependencies, bool may_overlap, KernelCall& call) {
  const Driver& api = driver();
  void* argument = call.launch.parameter.data();
  const CUDA_KERNEL_NODE_PARAMS parameters = node_for(call, &argument);
  const bool is_programmatic =
      may_overlap && call.programmatic_dependent_launch && api.cuGraphAddDependencies_v2 != nullptr;
  const std::size_t followed = is_programmatic ? 0 : dependencies.size();

  CUgraphNode node = nullptr;
  check(api.cuGraphAddKernelNode(&node, graph, followed > 0 ? dependencies.data() : nullptr, followed, &parameters),
        "add a kernel to a graph");
  if (call.launch.cluster > 1) {
    const CUlaunchAttributeValue cluster = cluster_attribute(call.launch);
    check(api.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster),
          "give a graph's kernel its cluster");
  }
  if (call.launch.prefers_l1) {
    const CUlaunchAttributeValue carveout = large_l1_attribute();
    check(api.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, &carveout),
          "give a graph's kernel its L1 cache");
  }
  if (is_programmatic) {
    CUgraphEdgeData edge{};
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    check(api.cuGraphAddDependencies_v2(graph, dependencies.data(), &node, &edge, 1),
          "add a programmatic dependency to a graph");
  }
  return node;
}

}  // namespace

CUgraphNode add_calls(const Gpu& gpu, CUgraph graph, std::span<const CUgraphNode> dependencies,
                      std::span<KernelCall> calls, std::vector<CUgraphNode>& nodes) {
  const Driver& api = driver();
  CUgraphNode previous = nullptr;
  for (std::size_t next = 0; next < calls.size();) {
    KernelCall& call = calls[next++];
    CUgraphNodeParams if_node{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
    if_node.conditional = {.type = CU_GRAPH_COND_TYPE_IF, .size = 2, .ctx = gpu.context};
    if (call.branches) {
      check(api.cuGraphConditionalHandleCreate(&if_node.conditional.handle, graph, gpu.context, 0, 0),
            "make a graph's condition");
      call.control.condition = if_node.conditional.handle;
      std::memcpy(call.launch.parameter.data(), &call.control, sizeof call.control);
    }
    nodes.push_back(previous == nullptr ? add_kernel(graph, dependencies, /*may_overlap=*/false, call)
                                        : add_kernel(graph, {&previous, 1}, /*may_overlap=*/true, call));
    previous = nodes.back();
    if (!call.branches) continue;
    check(api.cuGraphAddNode_v2(&previous, graph, &nodes.back(), nullptr, 1, &if_node), "add a branch to a graph");
    for (std::size_t side = 0; side < 2; next += call.branches->at(side++))
      add_calls(gpu, if_node.conditional.phGraph_out[side], {}, calls.subspan(next, call.branches->at(side)), nodes);
  }
  return previous;
}

void LaunchGraph::build() noexcept {
  try {
    const Driver& api = driver();
    const UsingGpu scope(gpu_);
    CUgraph graph = nullptr;
    check(api.cuGraphCreate(&graph, 0), "make a graph");
    graph_ = own(gpu_, graph, api.cuGraphDestroy);
    add_calls(gpu_, graph, {}, recording_.calls, nodes_);

    CUgraphExec executable = nullptr;
    check(api.cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiate a graph");
    executable_ = own(gpu_, executable, api.cuGraphExecDestroy);
    // Otherwise the first replay would pay for this.
    const Owned<CUstream> stream = create_stream(gpu_, CU_STREAM_NON_BLOCKING);
    check(api.cuGraphUpload(executable, stream.get()), "upload a graph");
    check(api.cuStreamSynchronize(stream.get()), "upload a graph");
    state_ = State::kReady;
  } catch (const std::exception& error) {
    discard(error.what());
  }
}

void LaunchGraph::discard(std::string problem) {
  executable_.reset();
  graph_.reset();
  problem_ = std::move(problem);
  state_ = State::kFailed;
}

void LaunchGraph::update(std::size_t call) {
  void* argument = recording_.calls[call].launch.parameter.data();
  const CUDA_KERNEL_NODE_PARAMS parameters = node_for(recording_.calls[call], &argument);
  check(driver().cuGraphExecKernelNodeSetParams(executable_.get(), nodes_[call], &parameters), "update a graph");
}

void LaunchGraph::launch(CUstream stream) const {
  check(driver().cuGraphLaunch(executable_.get(), stream), "launch a graph");
}

}  // namespace steppe::cuda
