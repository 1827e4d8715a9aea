#include "cuda/runtime/launch_graph.h"

#include <cstring>
#include <utility>

#include "base/fail.h"
#include "cuda/runtime/stream.h"

namespace steppe::cuda {
namespace {

/// Each branch has an edge from each of those before it.
constexpr std::size_t kMaxForks = 4;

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

/// With `may_overlap`, the dependencies are kernels of the same run.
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
  for (CUgraphNode dependency : dependencies.subspan(followed)) {
    CUgraphEdgeData edge{};
    edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC;
    edge.type = CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC;
    check(api.cuGraphAddDependencies_v2(graph, &dependency, &node, &edge, 1),
          "add a programmatic dependency to a graph");
  }
  return node;
}

}  // namespace

std::vector<CUgraphNode> add_calls(const Gpu& gpu, CUgraph graph, std::span<const CUgraphNode> dependencies,
                                   std::span<KernelCall> calls, std::vector<CUgraphNode>& nodes) {
  const Driver& api = driver();
  // The ends of the branches that run side by side, and the kernels that they all wait for.
  std::vector<CUgraphNode> ends;
  std::vector<CUgraphNode> stem;
  for (std::size_t next = 0; next < calls.size();) {
    KernelCall& call = calls[next++];
    CUgraphNodeParams if_node{.type = CU_GRAPH_NODE_TYPE_CONDITIONAL};
    if_node.conditional = {.type = CU_GRAPH_COND_TYPE_IF, .size = 2, .ctx = gpu.context};
    if (call.branches) {
      check(api.cuGraphConditionalHandleCreate(&if_node.conditional.handle, graph, gpu.context, 0, 0),
            "make a graph's condition");
      call.control.condition = if_node.conditional.handle;
    }
    const bool forks = call.may_fork && !stem.empty() && ends.size() < kMaxForks;
    if (forks) call.control.independent = 0;
    if (forks || call.branches) std::memcpy(call.launch.parameter.data(), &call.control, sizeof call.control);
    if (ends.empty()) {
      ends = {add_kernel(graph, dependencies, /*may_overlap=*/false, call)};
    } else if (forks) {
      ends.push_back(add_kernel(graph, stem, /*may_overlap=*/true, call));
    } else if (call.control.independent != 0) {
      ends.back() = add_kernel(graph, {&ends.back(), 1}, /*may_overlap=*/true, call);
    } else {
      stem = std::exchange(ends, {add_kernel(graph, ends, /*may_overlap=*/true, call)});
      if (!call.programmatic_dependent_launch) stem.clear();
    }
    nodes.push_back(ends.back());
    if (!call.branches) continue;
    expect(ends.size() == 1, "the kernel that chooses a branch waits for all before it");
    stem.clear();
    check(api.cuGraphAddNode_v2(ends.data(), graph, &nodes.back(), nullptr, 1, &if_node), "add a branch to a graph");
    for (std::size_t side = 0; side < 2; next += call.branches->at(side++))
      add_calls(gpu, if_node.conditional.phGraph_out[side], {}, calls.subspan(next, call.branches->at(side)), nodes);
  }
  return ends;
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
