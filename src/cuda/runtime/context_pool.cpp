#include "cuda/runtime/context_pool.h"

namespace steppe::cuda {

ContextPool::Entry& ContextPool::acquire() {
  const std::lock_guard lock(mutex_);
  if (idle_.empty()) {
    idle_.reserve(entries_.size() + 1);  // So that `release` cannot throw.
    return entries_.emplace_back(loaded_, initial_, budget_);
  }
  Entry* entry = idle_.back();
  idle_.pop_back();
  return *entry;
}

void ContextPool::release(Entry& entry) {
  const std::lock_guard lock(mutex_);
  entry.stats = entry.context.stats();
  idle_.push_back(&entry);
}

void ContextPool::release_idle() {
  const std::lock_guard lock(mutex_);
  for (const Entry* entry : idle_) {
    past_.direct_runs += entry->stats.direct_runs;
    past_.graph_runs += entry->stats.graph_runs;
    entries_.remove_if([entry](const Entry& other) { return &other == entry; });
  }
  idle_.clear();
}

void ContextPool::count(SessionStats& stats) const {
  const std::lock_guard lock(mutex_);
  stats.direct_runs += past_.direct_runs;
  stats.graph_runs += past_.graph_runs;
  for (const Entry& entry : entries_) {
    stats.direct_runs += entry.stats.direct_runs;
    stats.graph_runs += entry.stats.graph_runs;
    stats.graphs_held += entry.stats.graphs_held;
    stats.arena_bytes += entry.stats.arena_bytes;
  }
}

}  // namespace steppe::cuda
