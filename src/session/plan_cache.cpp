#include "session/plan_cache.h"

#include <algorithm>

#include "base/fail.h"
#include "base/interrupt.h"
#include "onnx/model.h"
#include "onnx/random_key.h"
#include "plan/walk.h"

namespace steppe {
namespace {

/// Each plan has its own weights and arenas, so a cache is bounded by bytes as well as by number. The plans that one
/// call can pass through (tied or not, regular or not, narrow or wide) are exempt, or such a call would rebuild them
/// every time.
constexpr std::size_t kMostPlans = 64;
constexpr std::size_t kExemptPlans = 4;
constexpr std::int64_t kMostSpareBytes = std::int64_t{1} << 30;

/// Each miss settles one more guard, unless two plans disagree on an earlier one: another thread is writing to the
/// input, or the value sits on a rounding edge. That could go on for ever.
constexpr int kMostRelapses = 4;

SessionStats stats_of(const Executable& executable) {
  SessionStats stats;
  executable.count(stats);
  return stats;
}

}  // namespace

bool PlanCache::Request::extends(const Request& other) const {
  const onnx::Assumptions& own = assumptions;
  const onnx::Assumptions& asked = other.assumptions;
  return wide_indices == other.wide_indices && own.tie_named_dimensions == asked.tie_named_dimensions &&
         own.regular_shapes == asked.regular_shapes && own.ranks == asked.ranks &&
         own.scalar_ranks == asked.scalar_ranks && own.replaced_defaults == asked.replaced_defaults &&
         own.guards.size() >= asked.guards.size() &&
         std::equal(asked.guards.begin(), asked.guards.end(), own.guards.begin());
}

PlanCache::PlanCache(const onnx::Model& model, const Target& target, Loader load)
    : model_(model), target_(target), load_(std::move(load)) {
  onnx::require_supported(model);
  if (onnx::needs_random_key(model)) random_keys_.emplace();
  const auto has_rank = [](const ValueInfo& input) { return input.shape.has_value(); };
  if (!std::ranges::all_of(model.info.inputs, has_rank)) return;
  try {
    insert(make({}));
  } catch (const Error& error) {
    // Hints that make the graph impossible are wrong, and the first call brings the true shapes.
    if (error.kind() != ErrorKind::kInvalidModel || !model.input_shapes_are_hints) throw;
  }
}

/// Arenas keep the size of their largest run. If memory runs out, `work` gets a second try with what they held, and a
/// failed run keeps nothing.
template <class Work>
auto PlanCache::with_all_memory(const Work& work) {
  for (bool is_last = false;; is_last = true) {
    try {
      return work();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kOutOfMemory) throw;
      const std::lock_guard lock(mutex_);
      for (const auto& entry : entries_) entry->executable->release_idle_memory();
      if (is_last) throw;
    }
  }
}

std::vector<Tensor> PlanCache::run(onnx::Assumptions assumptions, std::vector<Tensor> inputs,
                                   const std::vector<Destination>& outputs) {
  if (random_keys_) inputs.push_back(random_keys_->next());
  Request request{std::move(assumptions)};
  for (int relapses = 0; relapses <= kMostRelapses;) {
    const std::shared_ptr<const Entry> entry = find_or_make(request);
    if (!entry->ties.hold_for(inputs)) {
      request.assumptions.tie_named_dimensions = false;
      continue;
    }
    try {
      return with_all_memory([&] { return entry->executable->run(inputs, outputs); });
    } catch (const GuardMiss& miss) {
      if (miss.ordinal < request.assumptions.guards.size()) ++relapses;
      request.assumptions.guards = entry->request.assumptions.guards;
      learn(miss, request.assumptions);
    } catch (const IrregularShapes&) {
      expect(request.assumptions.regular_shapes, "only a plan for regular shapes checks for them");
      request.assumptions.regular_shapes = false;
      request.assumptions.guards.clear();
    } catch (const NeedsWideIndices&) {
      expect(!request.wide_indices, "64-bit indices serve any tensor");
      request.wide_indices = true;
      request.assumptions.guards.clear();
    }
  }
  fail(ErrorKind::kRunFailed, "a value that decides a rank, an axis or a branch kept changing during the run");
}

SessionStats PlanCache::stats() const {
  const std::lock_guard lock(mutex_);
  SessionStats stats = past_;
  for (const auto& entry : entries_) entry->executable->count(stats);
  return stats;
}

std::shared_ptr<const PlanCache::Entry> PlanCache::find(const Request& request) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) { return entry->request.extends(request); });
  if (found == entries_.end()) return nullptr;
  std::rotate(entries_.begin(), found, found + 1);
  return entries_.front();
}

std::shared_ptr<const PlanCache::Entry> PlanCache::find_or_make(const Request& request) {
  if (auto entry = find(request)) return entry;
  std::unique_lock lock(making_, std::defer_lock);
  sleep_until([&] { return lock.try_lock(); });  // Another thread may be compiling.
  if (auto entry = find(request)) return entry;
  try {
    auto entry = with_all_memory([&] { return make(request); });
    insert(entry);
    return entry;
  } catch (const Error& error) {
    // The model loaded, so what makes this graph impossible is the call's ranks or values.
    if (error.kind() == ErrorKind::kInvalidModel) throw Error(ErrorKind::kInvalidArgument, error.what());
    throw;
  }
}

/// The setup steps run here, and they too may meet guards and large tensors. Neither depends on the inputs.
std::shared_ptr<const PlanCache::Entry> PlanCache::make(Request request) {
  Target target = target_;
  target.wide_indices = target.wide_indices || request.wide_indices;
  while (true) {
    Plan plan = specialise(model_, request.assumptions, target);
    auto entry = std::make_shared<Entry>(Entry{request, Ties(*plan.graph), plan.graph->is_partial, nullptr});
    try {
      entry->executable = load_(std::move(plan));
      onnx::release_pages(model_);
      return entry;
    } catch (const GuardMiss& miss) {
      expect(miss.ordinal == request.assumptions.guards.size(), "a guard on constants always sees one value");
      learn(miss, request.assumptions);
    } catch (const NeedsWideIndices&) {
      expect(!target.wide_indices, "64-bit indices serve any tensor");
      target.wide_indices = true;
    }
  }
}

void PlanCache::insert(const std::shared_ptr<const Entry>& entry) {
  // Declared before the lock, so that the dropped plans are freed after it is released.
  Entries earlier;
  const std::lock_guard lock(mutex_);
  earlier.swap(entries_);
  entries_.push_back(entry);
  ++past_.plans;
  std::int64_t spare_bytes = 0;
  for (const auto& old : earlier) {
    const SessionStats stats = stats_of(*old->executable);
    // The new plan finds the guard's value as well as the partial one did.
    const bool superseded = old->is_partial && entry->request.extends(old->request);
    if (!superseded && entries_.size() >= kExemptPlans) spare_bytes += stats.weight_bytes + stats.arena_bytes;
    if (!superseded && entries_.size() < kMostPlans && spare_bytes <= kMostSpareBytes) {
      entries_.push_back(old);
      continue;
    }
    past_.kernels_compiled += stats.kernels_compiled;
    past_.kernels_from_cache += stats.kernels_from_cache;
    past_.direct_runs += stats.direct_runs;
    past_.graph_runs += stats.graph_runs;
  }
}

}  // namespace steppe
