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

}  // namespace

void LaunchGraph::build() noexcept {
  try {
    const Driver& api = driver();
    const UsingGpu scope(gpu_);
    CUgraph graph = nullptr;
    check(api.cuGraphCreate(&graph, 0), "make a graph");
    graph_ = own(gpu_, graph, api.cuGraphDestroy);
    add_calls(graph, 0, recording_.calls.size());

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

void LaunchGraph::add_calls(CUgraph graph, std::size_t first, std::size_t end) {
  const Driver& api = driver();
  CUgraphNode previous = nullptr;
  while (first < end) {
    KernelCall& call = recording_.calls[first++];
    CUgraphNodeParams if_node{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
    if_node.conditional = {.type = CU_GRAPH_COND_TYPE_IF, .size = 2, .ctx = gpu_.context};
    if (call.branches) {
      check(api.cuGraphConditionalHandleCreate(&if_node.conditional.handle, graph, gpu_.context, 0, 0),
            "make a graph's condition");
      call.control.condition = if_node.conditional.handle;
      std::memcpy(call.launch.parameter.data(), &call.control, sizeof call.control);
    }
    nodes_.push_back(previous = add_kernel(graph, previous, call));
    if (!call.branches) continue;
    check(api.cuGraphAddNode_v2(&previous, graph, &nodes_.back(), nullptr, 1, &if_node), "add a branch to a graph");
    for (std::size_t side = 0; side < 2; first += call.branches->at(side++))
      add_calls(if_node.conditional.phGraph_out[side], first, first + call.branches->at(side));
  }
}

CUgraphNode LaunchGraph::add_kernel(CUgraph graph, CUgraphNode previous, KernelCall& call) {
  const Driver& api = driver();
  void* argument = call.launch.parameter.data();
  const CUDA_KERNEL_NODE_PARAMS parameters = node_for(call, &argument);
  const bool is_programmatic =
      previous != nullptr && call.programmatic_dependent_launch && api.cuGraphAddDependencies_v2 != nullptr;
  const bool follows = previous != nullptr && !is_programmatic;

  CUgraphNode node = nullptr;
  check(api.cuGraphAddKernelNode(&node, graph, follows ? &previous : nullptr, follows ? 1 : 0, &parameters),
        "add a kernel to a graph");
  if (call.launch.cluster > 1) {
    const CUlaunchAttributeValue cluster = cluster_attribute(call.launch);
    check(api.cuGraphKernelNodeSetAttribute(node, CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &cluster),
          "give a graph's kernel its cluster");
  }
  if (is_programmatic) {
    CUgraphEdgeData edge{};
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    check(api.cuGraphAddDependencies_v2(graph, &previous, &node, &edge, 1), "add a programmatic dependency to a graph");
  }
  return node;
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
