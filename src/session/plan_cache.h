// The plans of one session. Nearly every model has one, made at load; guards and unusual inputs ask for more.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "onnx/import.h"
#include "plan/executable.h"
#include "session/random_keys.h"
#include "session/replanning.h"
#include "session/specialisation.h"

namespace steppe {

class PlanCache {
 public:
  /// Makes a plan ready to run on the session's device.
  using Loader = std::function<OrReplan<std::unique_ptr<Executable>>(Plan)>;

  /// Makes the first plan, unless that needs a shape that only a call brings. `model` outlives the cache.
  PlanCache(const onnx::Model& model, const Target& target, Loader load);

  /// Runs the plan that serves `inputs`, making it first if need be. Safe to call from several threads at once.
  std::vector<Tensor> run(const onnx::Assumptions& assumptions, std::vector<Tensor> inputs,
                          const std::vector<Destination>& outputs);
  /// The same, on the caller's stream.
  EnqueuedRun enqueue(const onnx::Assumptions& assumptions, std::vector<Tensor> inputs,
                      const std::vector<Destination>& outputs, Submission submission);
  SessionStats stats() const;
  void release_idle_memory();

 private:
  struct Entry {
    PlanRequest request;
    Ties ties;
    bool is_partial = false;
    std::unique_ptr<Executable> executable;
  };
  using Entries = std::vector<std::shared_ptr<const Entry>>;

  template <class Work>
  auto with_all_memory(const Work& work);
  template <class Start>
  auto serve(const onnx::Assumptions& assumptions, std::vector<Tensor>& inputs, const Start& start);
  template <class Start>
  auto serve_from(PlanRequest first, const std::vector<Tensor>& inputs, const Start& start);
  std::shared_ptr<const Entry> find(const PlanRequest& request);
  std::shared_ptr<const Entry> find_or_make(const PlanRequest& request);
  std::shared_ptr<const Entry> make(const PlanRequest& asked);
  void insert(const std::shared_ptr<const Entry>& entry);

  const onnx::Model& model_;
  Target target_;
  Loader load_;
  std::optional<RandomKeys> random_keys_;
  AutoPrecision precision_{target_};

  /// Held while a plan is made, so that two threads do not make the same one. Runs go on meanwhile.
  std::mutex making_;
  /// Held while memory is released, so that a run which lacks memory tries again only once it is free.
  std::recursive_mutex releasing_;
  mutable std::mutex mutex_;
  Entries entries_;  ///< The most recently used first.
  /// The number of plans made, and the counts of those since dropped.
  SessionStats past_;
};

}  // namespace steppe
