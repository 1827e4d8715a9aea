#include "cuda/runtime/context_pool.h"

#include <algorithm>

namespace steppe::cuda {
namespace {

bool has_ended(const RunQueue& queue) { return queue.has_ended(); }

}  // namespace

template <class Test>
ContextPool::Entry* ContextPool::take_queued(const Test& suits) {
  const auto found = std::ranges::find_if(queued_, [&](const Entry* entry) { return suits(entry->context.queue); });
  if (found == queued_.end()) return nullptr;
  Entry* entry = *found;
  queued_.erase(found);
  return entry;
}

ContextPool::Entry& ContextPool::acquire() {
  std::unique_lock lock(mutex_);
  if (!idle_.empty()) {
    Entry* entry = idle_.back();
    idle_.pop_back();
    return *entry;
  }
  if (Entry* entry = take_queued(has_ended)) {
    lock.unlock();
    entry->context.queue.drain();
    return *entry;
  }
  // So that `release` cannot throw.
  idle_.reserve(entries_.size() + 1);
  queued_.reserve(entries_.size() + 1);
  return entries_.emplace_back(loaded_, initial_, budget_);
}

ContextPool::Entry& ContextPool::acquire_for(std::uint64_t stream) {
  std::unique_lock lock(mutex_);
  if (Entry* entry = take_queued([stream](const RunQueue& queue) { return queue.stream() == stream; })) return *entry;
  lock.unlock();
  return acquire();
}

void ContextPool::release(Entry& entry) {
  entry.context.stream.give_back();
  const std::lock_guard lock(mutex_);
  entry.stats = entry.context.stats();
  (entry.context.queue.empty() ? idle_ : queued_).push_back(&entry);
}

void ContextPool::wait_for_queued_runs() {
  for (Entry* entry : queued_) entry->context.queue.drain();
}

void ContextPool::release_idle() {
  // Declared before the lock, since the owner of a run's tensor may need Python's GIL.
  std::list<Entry> released;
  const std::lock_guard lock(mutex_);
  while (Entry* entry = take_queued(has_ended)) idle_.push_back(entry);
  for (const Entry* entry : idle_) {
    past_.direct_runs += entry->stats.direct_runs;
    past_.graph_runs += entry->stats.graph_runs;
    released.splice(released.end(), entries_,
                    std::ranges::find_if(entries_, [entry](const Entry& other) { return &other == entry; }));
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
