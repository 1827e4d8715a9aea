#include "cuda/runtime/loaded_plan.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "base/fail.h"
#include "base/switches.h"
#include "cuda/card.h"
#include "plan/index_range.h"
#include "plan/named_range.h"

namespace steppe::cuda {
namespace {

/// No bound shows that a count is zero.
bool always_reads_counts(const Step& step) {
  const auto* check = std::get_if<step::Check>(&step.action);
  const ExprNode* condition = check == nullptr ? nullptr : check->node->as<prim::Check>()->condition.node();
  return condition != nullptr && condition->kind == ExprNode::Kind::kIsZero &&
         condition->operands[0].has(Origin::kCount) && condition->operands[0].node()->kind == ExprNode::Kind::kSymbol;
}

/// Half of L2 serves each multiprocessor, and the kernel that runs needs its share.
constexpr std::int64_t kMostPrefetchedBytes = 10 << 20;
constexpr int kFirstDriverWithLaunchCarveouts = 12060;

RunSettings read_settings(const Card& card) {
  RunSettings settings;
  settings.synchronizes_each_launch = switches::kSync.is_on();
  settings.programmatic_dependent_launch =
      card.chip->features.programmatic_dependent_launch && !switches::kNoChaining.is_on();
  settings.uses_graphs = !settings.synchronizes_each_launch && !switches::kNoGraphs.is_on();
  // A range names only what its own thread launches.
  settings.uses_launch_thread =
      !settings.synchronizes_each_launch && !NamedRange::has_tool() && !switches::kNoLaunchThread.is_on();
  settings.poisons_memory = switches::kPoison.is_on();
  settings.forces_tile = switches::kTile.number(-1) >= 0;
  settings.sets_carveouts = driver_version() >= kFirstDriverWithLaunchCarveouts && switches::kCarveout.text().empty();
  // Only the wgmma kernel can make room. Elsewhere a second graph would be the same as the first.
  if (const std::int64_t shared = card.uses_sm90_kernels ? switches::kSharedGpu.number(-1) : 0; shared >= 0)
    settings.shares_gpu = shared > 0;
  settings.trace_file = switches::kTrace.text();
  return settings;
}

}  // namespace

LoadedPlan::LoadedPlan(Plan made, int device, const std::filesystem::path& cache_dir)
    : plan(std::move(made)), settings(read_settings(card_of(plan.target))) {
  settings.cache_dir = cache_dir;
  load_kernels(device, cache_dir);
  // The driver tells this only of a kernel that is loaded. A whole GPU allows what the target assumed.
  if (card_of(plan.target).uses_sm90_kernels && !modules->empty()) {
    if (const int blocks = largest_cluster(*gpu, *modules->front()); blocks < card_of(plan.target).max_cluster_blocks) {
      detach_card(plan.target).max_cluster_blocks = blocks;
      kernels.clear();
      load_kernels(device, cache_dir);
    }
  }
  kernels_from_cache = std::max<std::int64_t>(std::ssize(*modules) - kernels_compiled, 0);
  analyze_steps();
  link_launches();
}

void LoadedPlan::load_kernels(int device, const std::filesystem::path& cache_dir) {
  std::vector<std::unique_ptr<Routine>> routines = make_routines(plan);
  const std::vector<const KernelSource*> sources = distinct_sources(routines);
  KernelCache cache(card_of(plan.target).compute_capability, cache_dir);
  modules = std::make_shared<const Modules>(load_modules(device, sources, cache));
  kernels_compiled += cache.compiled();
  gpu = &open_gpu(device);

  std::unordered_map<std::string_view, CUfunction> functions;
  for (std::size_t i = 0; i < sources.size(); ++i) functions[sources[i]->text] = (*modules)[i]->function;
  std::uint32_t next_failure = 1;
  for (std::size_t i = 0; i < routines.size(); ++i) {
    LoadedKernel& kernel = kernels.emplace_back();
    kernel.routine = std::move(routines[i]);
    for (const KernelSource& source : kernel.routine->sources) kernel.variants.push_back(functions.at(source.text));
    kernel.index_ranges = plan.shapes.add_all(doubtful_index_ranges(plan, plan.kernels[i]));
    kernel.failure_base = next_failure;
    for (const Failure& failure : kernel.routine->signature.failures) {
      kernel.failure_extents.push_back(plan.shapes.add(failure.extent));
      ++next_failure;
    }
    if (!settings.trace_file.empty()) kernel.root_shape = plan.shapes.add_all(plan.kernels[i].root.shape());
  }
}

void LoadedPlan::analyze_steps() {
  std::vector<bool> is_read(plan.buffers.size());
  LoadedKernel* last_product = nullptr;
  for (const Step& step : plan.steps) {
    for (const int buffer : step.allocates) {
      if (plan.buffers[buffer].home == Buffer::Home::kOutput && std::ranges::count(output_order, buffer) == 0)
        output_order.push_back(buffer);
    }
    if (const auto* launch = std::get_if<step::Launch>(&step.action)) {
      ++launches_per_run;
      can_fail = can_fail || !kernels[launch->kernel].failure_extents.empty();
      if (kernels[launch->kernel].routine->is_indirect) settings.uses_graphs = false;
      if (const int count = plan.kernels[launch->kernel].head->defined_count(); count >= 0) counts.push_back(count);
      if (const int weights = kernels[launch->kernel].routine->packed_weights; weights >= 0) {
        if (last_product != nullptr) last_product->next_weights = weights;
        last_product = &kernels[launch->kernel];
      }
      for (const auto& use : kernels[launch->kernel].routine->signature.buffers) is_read[use.buffer] = true;
    } else if (const auto* branch = std::get_if<step::If>(&step.action);
               branch != nullptr && !branch->node->counted.empty()) {
      has_device_conditions = true;
      if (branch->kernel < 0) settings.runs_in_pieces = true;
    } else if (const auto* readback = std::get_if<step::Readback>(&step.action)) {
      is_read[readback->buffer] = true;
      settings.runs_in_pieces = true;
    } else if (std::holds_alternative<step::Upload>(step.action) || std::holds_alternative<step::Turn>(step.action) ||
               always_reads_counts(step)) {
      settings.runs_in_pieces = true;
    }
  }
  for (const int buffer : plan.input_buffers) input_is_read.push_back(is_read[buffer]);
  overwritable_inputs.resize(plan.output_buffers.size());
  for (const LoadedKernel& kernel : kernels) {
    for (const auto& [input, output] : kernel.routine->in_place_buffers)
      overwritable_inputs[plan.buffers[output].index] = plan.buffers[input].index;
  }
}

/// Sets what each kernel does for the sake of its neighbours.
void LoadedPlan::link_launches() {
  std::vector<bool> is_written_backward(plan.buffers.size());
  LoadedKernel* previous = nullptr;
  for (const Step& step : plan.steps) {
    const auto* launch = std::get_if<step::Launch>(&step.action);
    if (launch != nullptr && previous != nullptr) previous->triggers_early = !launch->independent;
    previous = nullptr;
    if (launch == nullptr) continue;
    const Kernel& planned = plan.kernels[launch->kernel];
    LoadedKernel& kernel = kernels[launch->kernel];
    if (planned.phases == 1 && kernel.routine->triggers_early) previous = &kernel;
    const int input = kernel.routine->reversible_input;
    kernel.runs_backward = input >= 0 && !is_written_backward[input];
    for (const int buffer : planned.written_buffers()) is_written_backward[buffer] = kernel.runs_backward;
  }
}

bool LoadedPlan::prepare(Frame& frame, KernelCall& call) const {
  const LoadedKernel& kernel = kernels[call.kernel];
  call.launch = {.parameter = std::move(call.launch.parameter),
                 .wants_note = !settings.trace_file.empty(),
                 .shares_gpu = call.shares_gpu};
  call.launch.parameter.clear();
  // Blocks that only wait would take the room of other runs.
  call.control.triggers_early = kernel.triggers_early && !call.shares_gpu;
  call.control.runs_backward = kernel.runs_backward;
  if (kernel.next_weights >= 0) {
    call.control.next_weights = frame.addresses[kernel.next_weights];
    call.control.next_weight_bytes =
        std::min(frame.values[plan.buffers[kernel.next_weights].bytes], kMostPrefetchedBytes);
  }
  if (!kernel.routine->prepare(frame, call.control, call.launch)) return false;
  call.launch.prefers_l1 = call.launch.prefers_l1 && settings.sets_carveouts;
  call.function = kernel.variants.at(call.launch.variant);
  return true;
}

void LoadedPlan::raise_failure(std::uint32_t code, Frame& frame) const {
  for (const LoadedKernel& kernel : kernels) {
    const std::uint32_t index = code - kernel.failure_base;
    if (index >= kernel.failure_extents.size()) continue;
    raise(plan, kernel.routine->signature.failures[index], frame.values[kernel.failure_extents[index]]);
  }
  fail(ErrorKind::kInternal, "internal error: a kernel reported the unknown failure {}. Please report this.", code);
}

std::string LoadedPlan::describe_kernel(int kernel) const {
  const Routine& routine = *kernels[kernel].routine;
  const std::vector<int>& sources = plan.kernels[kernel].sources;
  return fmt::format("{}kernel {} ({}: {}){}", plan.kernels[kernel].is_setup ? "setup " : "", kernel, routine.kind,
                     routine.detail, sources.empty() ? "" : " of " + describe(plan.graph->sources[sources.front()]));
}

void LoadedPlan::forget_constants() {
  plan.setup.clear();
  for (Node& node : plan.graph->nodes) {
    if (auto* constant = std::get_if<prim::Constant>(&node.primitive)) constant->tensor = Tensor();
  }
}

}  // namespace steppe::cuda
