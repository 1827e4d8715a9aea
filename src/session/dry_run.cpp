#include "session/dry_run.h"

#include <algorithm>

#include "plan/index_range.h"
#include "plan/walk.h"

namespace steppe {
namespace {

struct DependsOnData {};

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
  void launch(const step::Launch& launch) override {
    for (const Slot range : index_ranges_[launch.kernel]) {
      if (values_.is_settled(range)) require_narrow({range}, values_);
    }
  }
  void upload(const Tensor& /*tensor*/, void* /*to*/) override {}
  void read_back(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/) override { throw DependsOnData{}; }

  void copy(const void* /*from*/, void* /*to*/, std::size_t /*bytes*/) override {}
  bool takes_both_branches(const step::If& /*branch*/) override { return true; }

  std::int64_t reach() const { return static_cast<std::int64_t>(reach_); }

 private:
  std::vector<std::vector<Slot>> index_ranges_;
  ShapeValues& values_;
  std::size_t reach_ = 0;
};

bool reads_back(const Step& step) { return std::holds_alternative<step::Readback>(step.action); }

}  // namespace

DryRun dry_run(Plan& plan, const std::vector<Tensor>& inputs) {
  try {
    if (std::ranges::any_of(plan.graph->input_symbols, &InputSymbol::is_element) ||
        std::ranges::any_of(plan.setup, reads_back) ||
        (!plan.target.is_gpu() &&
         std::ranges::any_of(plan.kernels, [](const Kernel& kernel) { return kernel.head->defined_count() >= 0; })) ||
        std::ranges::any_of(plan.steps,
                            [](const Step& next) { return std::holds_alternative<step::Turn>(next.action); })) {
      throw DependsOnData{};
    }
    std::vector<std::vector<Slot>> index_ranges;
    for (const Kernel& kernel : plan.kernels)
      index_ranges.push_back(plan.shapes.add_all(doubtful_index_ranges(plan, kernel)));
    Frame frame(plan);
    bind_inputs(plan, inputs, frame);
    frame.values.fetch_counts_with([]() -> const std::int64_t* { throw DependsOnData{}; });
    DryMachine machine(std::move(index_ranges), frame.values);
    walk(plan, plan.steps, frame, machine);
    return {machine.reach(), ""};
  } catch (const DependsOnData&) {
    return {std::nullopt, "it depends on data"};
  } catch (const IrregularShapes&) {
    throw;
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInternal) throw;
    const std::string_view message = error.what();
    return {std::nullopt, std::string(message.substr(0, message.find('\n')))};
  }
}

}  // namespace steppe
