#include "cuda/kernels/merged_launch.h"

#include <algorithm>
#include <functional>
#include <span>

#include "base/parallel.h"
#include "cuda/kernels/cache/cache_copy.h"
#include "cuda/kernels/cache/cache_problem.cuh"
#include "cuda/kernels/cache/cache_update.h"
#include "cuda/kernels/matmul/skinny/routine.h"

namespace steppe::cuda {
namespace {

using Routines = std::vector<std::unique_ptr<Routine>>;

/// A kernel's own routine, for the runs in which the merged one does not replace it.
class ReplaceableRoutine final : public Routine {
 public:
  ReplaceableRoutine(int kernel, std::unique_ptr<Routine> own, std::shared_ptr<const MergedRoutine> merged,
                     bool is_last)
      : kernel_(kernel), own_(std::move(own)), merged_(std::move(merged)), is_last_(is_last) {
    kind = own_->kind;
    detail = own_->detail;
    reversible_input = own_->reversible_input;
    triggers_early = own_->triggers_early;
    if (!merged_->always_replaces(kernel)) take_from(*own_);
    own_sources_ = static_cast<int>(sources.size());
    own_failures_ = static_cast<unsigned>(signature.failures.size());
    if (is_last) take_from(*merged_);
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    if (!merged_->replaces(frame, kernel_)) return own_->prepare(frame, control, launch);
    Control shifted = control;
    shifted.failure_base += own_failures_;
    if (!is_last_ || !merged_->prepare(frame, shifted, launch)) return false;
    launch.variant += own_sources_;
    return true;
  }

 private:
  void take_from(const Routine& routine) {
    const auto append = [](auto& to, const auto& more) { to.insert(to.end(), more.begin(), more.end()); };
    append(sources, routine.sources);
    append(signature.buffers, routine.signature.buffers);
    append(signature.failures, routine.signature.failures);
    append(signature.exact_indices, routine.signature.exact_indices);
    append(in_place_buffers, routine.in_place_buffers);
    argument_bytes = std::max(argument_bytes, routine.argument_bytes);
    if (&routine == own_.get() || sources.size() == routine.sources.size()) packed_weights = routine.packed_weights;
  }

  int kernel_;
  std::unique_ptr<Routine> own_;
  std::shared_ptr<const MergedRoutine> merged_;
  bool is_last_;
  int own_sources_ = 0;
  unsigned own_failures_ = 0;
};

struct Merger {
  /// In the order of their launches.
  std::vector<int> kernels;
  std::function<std::unique_ptr<MergedRoutine>()> make;
};

class Finder {
 public:
  Finder(const Plan& plan, const Routines& routines)
      : plan_(plan),
        routines_(routines),
        users_(plan.buffers.size()),
        releases_(plan.buffers.size(), plan.steps.size()),
        steps_(plan.kernels.size()) {
    for (std::size_t at = 0; at < plan.steps.size(); ++at) {
      const Step& step = plan.steps[at];
      for (const int buffer : step.releases) releases_[buffer] = at;
      if (const auto* readback = std::get_if<step::Readback>(&step.action)) users_[readback->buffer].push_back(-1);
      if (const auto* turn = std::get_if<step::Turn>(&step.action)) {
        for (const int buffer : turn->yields) users_[buffer].push_back(-1);
      }
      const auto* launch = std::get_if<step::Launch>(&step.action);
      if (launch == nullptr || launch->phase > 0) continue;
      steps_[launch->kernel] = at;
      for (const auto& use : routines[launch->kernel]->signature.buffers) users_[use.buffer].push_back(launch->kernel);
    }
  }

  /// Kernels that may run side by side may also be launched together, and as late as the last of them.
  std::vector<Merger> run() {
    std::vector<int> group;
    for (const Step& step : plan_.steps) {
      const auto* launch = std::get_if<step::Launch>(&step.action);
      if (launch == nullptr || !launch->independent) merge(std::exchange(group, {}));
      if (launch != nullptr && launch->phase == 0 && !routines_[launch->kernel]->is_indirect)
        group.push_back(launch->kernel);
    }
    merge(group);
    merge_copies();
    return std::move(mergers_);
  }

 private:
  void merge(const std::vector<int>& group) {
    merge_cache_updates(group);
    std::vector<std::vector<skinny::Product>> families;
    for (const int kernel : group) {
      const std::optional<skinny::Product> product = skinny::as_product(plan_, plan_.kernels[kernel]);
      if (!product) continue;
      const auto family = std::ranges::find_if(families, [&](const std::vector<skinny::Product>& siblings) {
        return siblings.size() < kMostSkinnyProducts && siblings.front().is_sibling_of(*product);
      });
      (family == families.end() ? families.emplace_back() : *family).push_back(*product);
    }
    for (const std::vector<skinny::Product>& siblings : families) merge_products(siblings);
  }

  /// The planner puts the copies of pasts first. None of them waits for another.
  void merge_copies() {
    std::vector<int> kernels;
    std::optional<RowCopy> shared;
    const auto end_launch = [&] {
      if (kernels.size() > 1)
        mergers_.push_back({kernels, [&plan = plan_, kernels] { return make_copy_routine(plan, kernels); }});
      kernels.clear();
    };
    for (const Step& step : plan_.steps) {
      const auto* launch = std::get_if<step::Launch>(&step.action);
      const auto copy = launch != nullptr ? as_row_copy(plan_, plan_.kernels[launch->kernel]) : std::nullopt;
      if (std::exchange(shared, copy) != copy || kernels.size() == kMostCopies) end_launch();
      if (copy) kernels.push_back(launch->kernel);
    }
    end_launch();
  }

  void merge_cache_updates(const std::vector<int>& group) {
    std::vector<int> kernels = cache_updates_and_companions(plan_, group);
    if (kernels.empty()) return;
    std::vector<bool> may_be_in_place;
    for (const int kernel : kernels) {
      const std::optional<int> past = overwritable_input(plan_, plan_.kernels[kernel]);
      may_be_in_place.push_back(past && std::ranges::count(users_[*past], kernel) == std::ssize(users_[*past]));
    }
    mergers_.push_back({kernels, [&plan = plan_, kernels, may_be_in_place] {
                          return make_cache_routine(plan, kernels, may_be_in_place);
                        }});
  }

  void merge_products(const std::vector<skinny::Product>& siblings) {
    std::vector<int> kernels;
    for (const skinny::Product& product : siblings)
      kernels.push_back(static_cast<int>(product.kernel - plan_.kernels.data()));
    const int norm = norm_before(siblings.front(), kernels);
    if (norm >= 0) kernels.insert(kernels.begin(), norm);
    if (kernels.size() == 1 && siblings.front().format.has_codes()) return;
    mergers_.push_back({kernels, [&plan = plan_, siblings, norm] {
                          return skinny::make_routine(plan, siblings, norm >= 0 ? &plan.kernels[norm] : nullptr);
                        }});
  }

  /// The norm that only `readers` read, and whose own inputs last until they run. Otherwise -1.
  int norm_before(const skinny::Product& product, const std::vector<int>& readers) const {
    const std::vector<int>& users = users_[product.x.buffer];
    const int norm = users.front();
    const auto is_known = [&](int user) { return user == norm || std::ranges::count(readers, user) > 0; };
    if (norm < 0 || plan_.buffers[product.x.buffer].home != Buffer::Home::kArena || routines_[norm]->is_indirect ||
        !std::ranges::all_of(users, is_known) || !skinny::is_norm_of(plan_, plan_.kernels[norm], product))
      return -1;
    const std::size_t last = steps_[readers.back()];
    const auto lasts = [&](const Signature::BufferUse& use) { return use.written || releases_[use.buffer] >= last; };
    const auto is_launch = [](const Step& step) { return std::holds_alternative<step::Launch>(step.action); };
    const bool fits = std::ranges::all_of(routines_[norm]->signature.buffers, lasts) &&
                      std::ranges::all_of(std::span(plan_.steps).subspan(steps_[norm], last - steps_[norm]), is_launch);
    return fits ? norm : -1;
  }

  const Plan& plan_;
  const Routines& routines_;
  /// For each buffer, the kernels that touch it, in order. -1 stands for the host.
  std::vector<std::vector<int>> users_;
  /// The step after which each buffer is free, and the one that launches each kernel.
  std::vector<std::size_t> releases_;
  std::vector<std::size_t> steps_;
  std::vector<Merger> mergers_;
};

}  // namespace

void add_merged_launches(Plan& plan, Routines& routines) {
  // The host may have to wait for extents that depend on counts, and a merged routine would ask for them earlier.
  if (plan.count_buffer >= 0) return;
  const std::vector<Merger> mergers = Finder(plan, routines).run();
  std::vector<std::shared_ptr<MergedRoutine>> merged(mergers.size());
  for_each_in_parallel(mergers.size(), [&](std::size_t i) { merged[i] = mergers[i].make(); });
  for (std::size_t i = 0; i < mergers.size(); ++i) {
    if (merged[i]->is_indirect) continue;
    merged[i]->bind(plan.shapes);
    for (const int kernel : mergers[i].kernels) {
      routines[kernel] = std::make_unique<ReplaceableRoutine>(kernel, std::move(routines[kernel]), merged[i],
                                                              kernel == mergers[i].kernels.back());
    }
  }
}

}  // namespace steppe::cuda
