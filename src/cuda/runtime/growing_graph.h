// A CUDA graph for a loop whose lengths grow by one in each call, as a decoder's do. No shape recurs there. So while
// the GPU works on one call, the host gives the graph the launches of the next.
#pragma once

#include <memory>

#include "cuda/runtime/graph_cache.h"

namespace steppe::cuda {

struct ExecutionContext;
struct LaunchOptions;

class GrowingGraph {
 public:
  /// The graph, if it is ready for a run with this key.
  LaunchGraph* find(const GraphCache::Key& key) const;

  /// After a run's launches. If its key went on from the two before, prepares the graph for the key that follows.
  void look_ahead(ExecutionContext& context, const LaunchOptions& options);

 private:
  /// Notes the key, and returns whether it grew as the one before did.
  bool keeps_growing(const GraphCache::Key& key);
  bool try_to_adopt(Recording& recording);

  GraphCache::Key last_key_;
  /// 0 or 1 for each of its values, or empty if they changed in another way.
  GraphCache::Key last_step_;
  /// What `graph_` is for. Empty if it is for none.
  GraphCache::Key key_;
  std::shared_ptr<LaunchGraph> graph_;
};

}  // namespace steppe::cuda
