#include "session/dry_run.h"

#include <algorithm>

#include "plan/index_range.h"
#include "plan/walk.h"

namespace steppe {
namespace {

/// Takes a plan's steps only to see how far the arena reaches.
class DryMachine final : public Machine {
 public:
  /// For each kernel, `index_ranges` has those that might be too long.
  DryMachine(std::vector<std::vector<Slot>> index_ranges, ShapeValues& values)
      : index_ranges_(std::move(index_ranges)), values_(values) {}

  void* arena(std::size_t /*offset*/, std::size_t end) override {
    reach_ = std::max(reach_, end);
    return nullptr;
  }
  void* allocate(int /*buffer*/, std::size_t /*bytes*/) override { return nullptr; }
  bool can_index(int kernel) override {
    return std::ranges::all_of(index_ranges_[kernel], [&](Slot range) {
      return !values_.is_settled(range) || fit_narrow_indices({range}, values_);
    });
  }
  void launch(const step::Launch& /*launch*/) override {}
  void upload(const Tensor& /*tensor*/, void* /*to*/) override {}
  void read_back(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/) override {}
  void copy(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/) override {}
  bool takes_both_branches(const step::If& /*branch*/) override { return true; }

  std::int64_t reach() const { return static_cast<std::int64_t>(reach_); }

 private:
  std::vector<std::vector<Slot>> index_ranges_;
  ShapeValues& values_;
  std::size_t reach_ = 0;
};

bool reads_back(const Step& step) { return std::holds_alternative<step::Readback>(step.action); }

/// Whether it is plain without a walk that shapes alone do not decide the steps.
bool always_needs_data(const Plan& plan) {
  const auto finds_count = [](const Kernel& kernel) { return kernel.head->defined_count() >= 0; };
  const auto turns = [](const Step& next) { return std::holds_alternative<step::Turn>(next.action); };
  return std::ranges::any_of(plan.graph->input_symbols, &InputSymbol::is_element) ||
         std::ranges::any_of(plan.setup, reads_back) ||
         (!plan.target.is_gpu() && std::ranges::any_of(plan.kernels, finds_count)) ||
         std::ranges::any_of(plan.steps, turns);
}

}  // namespace

OrReplan<DryRun> dry_run(Plan& plan, const std::vector<Tensor>& inputs) {
  const auto depends_on_data = [] { return DryRun{std::nullopt, "it depends on data"}; };
  if (always_needs_data(plan)) return depends_on_data();
  try {
    std::vector<std::vector<Slot>> index_ranges;
    for (const Kernel& kernel : plan.kernels)
      index_ranges.push_back(plan.shapes.add_all(doubtful_index_ranges(plan, kernel)));
    Frame frame(plan);
    if (const std::optional<Replan> replan = bind_inputs(plan, inputs, frame)) return *replan;
    DryMachine machine(std::move(index_ranges), frame.values);
    const DryWalk walked = dry_walk(plan, frame, machine);
    if (walked.replan) return *walked.replan;
    return walked.needs_data ? depends_on_data() : DryRun{machine.reach(), ""};
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInternal) throw;
    const std::string_view message = error.what();
    return DryRun{std::nullopt, std::string(message.substr(0, message.find('\n')))};
  }
}

}  // namespace steppe
