#include "session/plan_cache.h"

#include <algorithm>

#include "base/fail.h"
#include "base/interrupt.h"
#include "onnx/model.h"
#include "onnx/random_key.h"

namespace steppe {
namespace {

/// Each plan has arenas and some weights of its own, so a cache is bounded by bytes as well as by number. The plans
/// that one call can pass through (tied or not, regular or not, narrow or wide) are exempt, or such a call would
/// rebuild them every time.
constexpr std::size_t kMostPlans = 64;
constexpr std::size_t kExemptPlans = 4;
constexpr std::int64_t kMostSpareBytes = std::int64_t{1} << 30;

SessionStats stats_of(const Executable& executable) {
  SessionStats stats;
  executable.count(stats);
  return stats;
}

}  // namespace

PlanCache::PlanCache(const onnx::Model& model, const Target& target, Loader load)
    : model_(model), target_(target), load_(std::move(load)) {
  onnx::require_supported(model);
  if (onnx::needs_random_key(model)) random_keys_.emplace();
  const auto has_rank = [](const ValueInfo& input) { return input.shape.has_value(); };
  if (!std::ranges::all_of(model.info.inputs, has_rank)) return;
  try {
    insert(precision_.until_in_range([&](const Widening& widening) { return make({.widening = widening}); }));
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
      release_idle_memory();
      if (is_last) throw;
    }
  }
}

/// Calls `start` with the executables that might serve `inputs`, until one does.
template <class Start>
auto PlanCache::serve_from(PlanRequest first, const std::vector<Tensor>& inputs, const Start& start) {
  using Outcome = std::invoke_result_t<Start, Executable&>;
  return replan_until_served(std::move(first), [&](PlanRequest& request) -> Outcome {
    const std::shared_ptr<const Entry> entry = find_or_make(request);
    if (!entry->ties.hold_for(inputs)) return Replan{Replan::Reason::kUnequalExtents};
    Outcome outcome = with_all_memory([&] { return start(*entry->executable); });
    if (const auto* replan = std::get_if<Replan>(&outcome);
        replan != nullptr && replan->reason == Replan::Reason::kGuardMiss)
      request.assumptions.guards = entry->request.assumptions.guards;
    return outcome;
  });
}

template <class Start>
auto PlanCache::serve(const onnx::Assumptions& assumptions, std::vector<Tensor>& inputs, const Start& start) {
  if (random_keys_) inputs.push_back(random_keys_->next());
  return precision_.until_in_range([&](const Widening& widening) {
    return serve_from({.assumptions = assumptions, .widening = widening}, inputs, start);
  });
}

std::vector<Tensor> PlanCache::run(const onnx::Assumptions& assumptions, std::vector<Tensor> inputs,
                                   const std::vector<Destination>& outputs) {
  return serve(assumptions, inputs, [&](Executable& executable) { return executable.run(inputs, outputs); });
}

EnqueuedRun PlanCache::enqueue(const onnx::Assumptions& assumptions, std::vector<Tensor> inputs,
                               const std::vector<Destination>& outputs, Submission submission) {
  submission.has_random_key = random_keys_.has_value();
  return serve(assumptions, inputs,
               [&](Executable& executable) { return executable.enqueue(inputs, outputs, submission); });
}

void PlanCache::release_idle_memory() {
  const std::lock_guard releasing(releasing_);
  // Not under `mutex_`, since the owner of a run's tensor may need Python's GIL.
  std::unique_lock lock(mutex_);
  const Entries entries = entries_;
  lock.unlock();
  for (const auto& entry : entries) entry->executable->release_idle_memory();
}

SessionStats PlanCache::stats() const {
  const std::lock_guard lock(mutex_);
  SessionStats stats = past_;
  for (const auto& entry : entries_) entry->executable->count(stats);
  return stats;
}

std::shared_ptr<const PlanCache::Entry> PlanCache::find(const PlanRequest& request) {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find_if(entries_, [&](const auto& entry) { return entry->request.extends(request); });
  if (found == entries_.end()) return nullptr;
  std::rotate(entries_.begin(), found, found + 1);
  return entries_.front();
}

std::shared_ptr<const PlanCache::Entry> PlanCache::find_or_make(const PlanRequest& request) {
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

/// The setup steps run here, and they too may meet a tensor that needs wide indices, whatever the inputs are.
std::shared_ptr<const PlanCache::Entry> PlanCache::make(const PlanRequest& asked) {
  return replan_until_served(asked, [&](const PlanRequest& request) -> OrReplan<std::shared_ptr<const Entry>> {
    Plan plan = specialise(model_, request.assumptions, request.applied_to(target_));
    // If only the setup needs wide indices, the plan still answers the request for narrow ones.
    Entry entry{
        {request.assumptions, asked.wide_indices, asked.widening}, Ties(*plan.graph), plan.graph->is_partial, nullptr};
    OrReplan<std::unique_ptr<Executable>> loaded = load_(std::move(plan));
    if (const auto* replan = std::get_if<Replan>(&loaded)) {
      expect(replan->reason == Replan::Reason::kWideIndices, "the setup steps have no guards or checks");
      return *replan;
    }
    entry.executable = std::get<0>(std::move(loaded));
    onnx::release_pages(model_);
    return std::make_shared<const Entry>(std::move(entry));
  });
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
    const bool superseded = (old->is_partial && entry->request.extends(old->request)) ||
                            old->request.widening.step < entry->request.widening.step;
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
