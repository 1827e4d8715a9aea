#include "provider.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "onnx/node_selection.h"
#include "partition.h"
#include "stream_order.h"

namespace steppe::ort {
namespace {

constexpr std::size_t kMostNodesListed = 20;
/// Earlier releases give the fused nodes of each offer the same names, which then clash.
constexpr int kFirstWithSeveralClaims = 25;

/// Subgraphs are offered first. Theirs are taken only where their If or Loop cannot be taken whole.
bool takes_from_subgraph(const OrtGraph* graph) {
  return ort_release() >= kFirstWithSeveralClaims && !has_operators_of(graph, get(api().Graph_GetParentNode, graph));
}

bool names_nodes_of(const Model& model, const std::string& pattern) {
  try {
    return !onnx::select_nodes(model.parsed(), {pattern}).empty();
  } catch (const Error&) {
    return false;
  }
}

/// What `keep_fp32` names in one group of nodes. The rest may be in another.
std::vector<std::string> patterns_for(const Model& model, const std::vector<std::string>& lists) {
  std::vector<std::string> patterns;
  for (const std::string& list : lists) {
    if (names_nodes_of(model, list)) {
      patterns.push_back(list);
    } else {
      std::ranges::copy_if(onnx::split_patterns(list), std::back_inserter(patterns),
                           [&](const std::string& pattern) { return names_nodes_of(model, pattern); });
    }
  }
  return patterns;
}

std::string_view run_entry(const OrtRunOptions* run_options, const char* key) {
  const char* value = api().GetRunConfigEntry(run_options, key);
  return value == nullptr ? "" : value;
}

/// ONNX Runtime refuses a list with a device on which it has no arena of its own, so any list counts.
bool shrinks_arenas(const OrtRunOptions* run_options) {
  return !run_entry(run_options, "memory.enable_memory_arena_shrinkage").empty();
}

void fuse(const Nodes& nodes, OrtEpGraphSupportInfo* support) {
  const OrtNodeFusionOptions options{.ort_version_supported = kApiVersion, .drop_constant_initializers = true};
  check(api().GetEpApi()->EpGraphSupportInfo_AddNodesToFuse(support, nodes.data(), nodes.size(), &options));
}

}  // namespace

Provider::Provider(const OrtSessionOptions* session_options, std::optional<int> tensors_gpu, const OrtLogger* logger)
    : OrtEp{}, logger_(logger), name_(tensors_gpu ? kCudaProviderName : kProviderName) {
  try {
    options_ = read_options(session_options, tensors_gpu);
  } catch (...) {
    failure_ = std::current_exception();
  }
  ort_version_supported = kApiVersion;
  GetName = [](const OrtEp* self) noexcept { return static_cast<const Provider*>(self)->name_; };
  GetPreferredDataLayout = [](OrtEp*, OrtEpDataLayout* layout) noexcept -> OrtStatus* {
    *layout = OrtEpDataLayout_NCHW;
    return nullptr;
  };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->claim(graph, support); });
  };
  Compile = [](OrtEp* self, const OrtGraph** graphs, const OrtNode** nodes, std::size_t count,
               OrtNodeComputeInfo** compiled, OrtNode**) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->compile(graphs, nodes, count, compiled); });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo** compiled, std::size_t count) noexcept {
    for (std::size_t i = 0; i < count; ++i) delete static_cast<FusedNode*>(compiled[i]);
  };
  OnRunStart = [](OrtEp* self, const OrtRunOptions* run_options) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->begin_run(run_options); });
  };
  OnRunEnd = [](OrtEp* self, const OrtRunOptions* run_options, bool) noexcept {
    return guarded([&] { static_cast<Provider*>(self)->end_run(run_options); });
  };
}

void Provider::begin_run(const OrtRunOptions* run_options) const {
  if (options_.stream == nullptr) return;
  // An arena can be freed only once its run has ended.
  const bool skips_wait =
      run_entry(run_options, "disable_synchronize_execution_providers") == "1" && !shrinks_arenas(run_options);
  for (const std::string& error :
       StreamOrder::of_thread().begin_run(options_.session.device.value(), options_.stream, skips_wait))
    log(logger_, ORT_LOGGING_LEVEL_ERROR, error);
}

void Provider::end_run(const OrtRunOptions* run_options) const {
  if (options_.stream != nullptr) StreamOrder::of_thread().end_run();
  if (!shrinks_arenas(run_options)) return;
  for (const FusedNode* node : nodes_) node->release_memory();
}

void Provider::claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
  Partition found;
  try {
    is_in_subgraph_ = is_subgraph(graph);
    if (is_in_subgraph_ && !takes_from_subgraph(graph)) return;
    if (!failure_) found = partition(graph);
  } catch (...) {
    failure_ = std::current_exception();
  }
  if (!found.left.empty() && !can_share_graphs()) {
    log(logger_, ORT_LOGGING_LEVEL_WARNING,
        "Steppe runs none of this model, since ONNX Runtime 1.23.0 cannot share one with a plugin. Upgrade it.");
    found.groups.clear();
  }
  if (failure_) {
    for (const OrtNode* node : nodes_of(graph)) found.groups.push_back({node});
  }
  if (has_compiled_ && ort_release() < kFirstWithSeveralClaims) {
    for (const Nodes& group : std::exchange(found.groups, {})) {
      for (const OrtNode* node : group) {
        found.left.push_back(
            fmt::format("{}: it comes from a function, whose nodes a plugin can take from version 1.{}", describe(node),
                        kFirstWithSeveralClaims));
      }
    }
  }
  for (const Nodes& group : found.groups) fuse(group, support);
  left_ = std::move(found.left);
  if (found.groups.empty()) report_left_nodes();
}

void Provider::compile(const OrtGraph** graphs, const OrtNode** nodes, std::size_t count,
                       OrtNodeComputeInfo** compiled) {
  if (failure_) std::rethrow_exception(failure_);
  report_left_nodes();
  std::vector<std::unique_ptr<FusedNode>> made;
  for (std::size_t i = 0; i < count; ++i) {
    const Model model = read_model(graphs[i], nodes_of(graphs[i]), inputs_of(nodes[i]), outputs_of(nodes[i]),
                                   /*copies_weights=*/true, /*keeps_defaults=*/options_.has_gpu_tensors);
    ProviderOptions own = options_;
    own.session.keep_fp32 = patterns_for(model, options_.session.keep_fp32);
    kept_.insert(own.session.keep_fp32.begin(), own.session.keep_fp32.end());
    made.push_back(std::make_unique<FusedNode>(model, own));
  }
  for (const std::string& list : options_.session.keep_fp32) {
    if (is_in_subgraph_ || kept_.contains(list)) continue;
    for (const std::string& pattern : onnx::split_patterns(list)) {
      if (pattern.empty() || kept_.contains(pattern)) continue;
      fail(ErrorKind::kInvalidArgument,
           "keep_fp32 names {}, but Steppe was given no such node. ONNX Runtime's own rewrites may have renamed it",
           quote(pattern));
    }
  }
  for (const auto& node : made) nodes_.push_back(node.get());
  for (std::size_t i = 0; i < count; ++i) compiled[i] = made[i].release();
  has_compiled_ = true;
}

void Provider::report_left_nodes() {
  if (left_.empty()) return;
  std::string message = fmt::format("Steppe leaves {} node{} to ONNX Runtime's other providers:", left_.size(),
                                    left_.size() == 1 ? "" : "s");
  for (std::size_t i = 0; i < left_.size() && i < kMostNodesListed; ++i) message += "\n  " + left_[i];
  if (left_.size() > kMostNodesListed) message += fmt::format("\n  and {} more", left_.size() - kMostNodesListed);
  log(logger_, ORT_LOGGING_LEVEL_WARNING, message);
  left_.clear();
}

}  // namespace steppe::ort
