#include "cuda/runtime/growing_graph.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "cuda/runtime/background.h"
#include "cuda/runtime/launcher.h"
#include "ir/builder.h"

namespace steppe::cuda {
namespace {

/// With fewer, launching them takes the host no longer than looking ahead does.
constexpr std::size_t kLeastLaunches = 4;

class Recorder final : public Launcher {
 public:
  /// The inputs and outputs stay where they were. A run that has them elsewhere updates the graph.
  Recorder(ExecutionContext& context, Frame& frame, const LaunchOptions& options)
      : Launcher(context, frame, options,
                 [&frame](int buffer, std::size_t /*bytes*/) { return frame.addresses[buffer]; }) {}

 private:
  void submit_call(KernelCall& /*call*/) override {}
};

/// Nothing if a run with that key would fail, or would need another plan.
std::optional<Recording> record_for(const GraphCache::Key& key, ExecutionContext& context, LaunchOptions options) {
  Frame frame = context.frame;
  for (std::size_t i = 0; i < context.key_symbols.size(); ++i)
    frame.values.set_symbol(context.key_symbols[i].symbol, key[i]);
  std::vector<KernelCall> calls;
  calls.reserve(context.loaded.launches_per_run);
  options.record = &calls;
  Recorder recorder(context, frame, options);
  try {
    if (walk(context.loaded.plan, context.loaded.plan.steps, frame, recorder) || calls.empty()) return std::nullopt;
  } catch (const Error& error) {
    // The cache may be full, or the GPU.
    if (error.kind() == ErrorKind::kInternal) throw;
    return std::nullopt;
  }
  return Recording{std::move(calls), std::move(frame.addresses)};
}

/// Whether a graph's node for one can be changed into the other.
bool have_one_node(const KernelCall& a, const KernelCall& b) {
  return a.function == b.function && a.launch.cluster == b.launch.cluster &&
         a.programmatic_dependent_launch == b.programmatic_dependent_launch;
}

bool are_equal(const Launch& a, const Launch& b) {
  return a.grid == b.grid && a.block == b.block && a.shared_bytes == b.shared_bytes && a.parameter == b.parameter;
}

}  // namespace

LaunchGraph* GrowingGraph::find(const GraphCache::Key& key) const {
  return graph_ && key == key_ && graph_->is_ready() ? graph_.get() : nullptr;
}

bool GrowingGraph::keeps_growing(const GraphCache::Key& key) {
  if (key == last_key_) return false;
  GraphCache::Key step;
  for (std::size_t i = 0; i < last_key_.size(); ++i) {
    if (key[i] == last_key_[i] || (key[i] > last_key_[i] && key[i] - 1 == last_key_[i]))
      step.push_back(key[i] - last_key_[i]);
  }
  if (step.size() != key.size()) step.clear();
  last_key_ = key;
  return std::exchange(last_step_, step) == step && !step.empty();
}

void GrowingGraph::look_ahead(ExecutionContext& context, const LaunchOptions& options) {
  const LoadedPlan& loaded = context.loaded;
  const bool is_one_graph = loaded.settings.uses_graphs && !loaded.settings.runs_in_pieces &&
                            !loaded.has_device_conditions && loaded.counts.empty();
  if (!is_one_graph || loaded.launches_per_run < kLeastLaunches || options.trace != nullptr ||
      !keeps_growing(context.graphs.key()))
    return;
  if (graph_ && graph_->is_waiting()) return;
  GraphCache::Key next = last_key_;
  for (std::size_t i = 0; i < next.size(); ++i) {
    if (last_step_[i] != 0 && (i >= context.key_symbols.size() || next[i] >= Builder::kMaxExtent)) return;
    next[i] += last_step_[i];
  }
  key_.clear();
  std::optional<Recording> recording = record_for(next, context, options);
  if (!recording) return;
  if (!try_to_adopt(*recording)) {
    // The old graph may be running, so the thread that builds the new one lets go of it.
    auto old = std::exchange(graph_, std::make_shared<LaunchGraph>(*loaded.gpu, std::move(*recording), loaded.modules));
    run_in_background([old = std::move(old), wanted = std::weak_ptr(graph_)]() mutable {
      old.reset();
      if (const std::shared_ptr<LaunchGraph> still_wanted = wanted.lock()) still_wanted->build();
    });
  }
  key_ = std::move(next);
}

// A change to a graph leaves its earlier launches as they were.
bool GrowingGraph::try_to_adopt(Recording& recording) {
  if (!graph_ || !graph_->is_ready() || !std::ranges::equal(graph_->recording().calls, recording.calls, have_one_node))
    return false;
  std::swap(graph_->recording(), recording);
  try {
    for (std::size_t i = 0; i < recording.calls.size(); ++i) {
      if (!are_equal(recording.calls[i].launch, graph_->recording().calls[i].launch)) graph_->update(i);
    }
  } catch (const Error&) {
    std::swap(graph_->recording(), recording);
    return false;
  }
  return true;
}

}  // namespace steppe::cuda
