#include "steppe/explain.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/fail.h"
#include "cpu/executable.h"
#include "cuda/backend.h"
#include "cuda/card.h"
#include "plan/walk.h"
#include "session/dry_run.h"
#include "session/interface.h"
#include "session/replanning.h"
#include "session/specialisation.h"
#include "steppe/device.h"

namespace steppe {
namespace {

constexpr std::string_view kUsualChip = "sm_90";

Target as_in_a_session(int gpu, Precision precision) {
  Target target = cuda::target_of_device(gpu, precision);
  cuda::use_calibration(target, gpu, {});
  return target;
}

Target target_to_explain(const ExplainOptions& options) {
  if (options.target == "cpu") return {};
  if (options.target.starts_with("cuda")) {
    const int index = parse_device(options.target)->index;
    cuda::require_usable(index);
    return as_in_a_session(index, options.precision);
  }
  if (!options.target.empty()) return cuda::target_of_chip(options.target, options.precision);
  const std::optional<int> gpu = first_usable_gpu();
  return gpu ? as_in_a_session(*gpu, options.precision) : cuda::target_of_chip(kUsualChip, options.precision);
}

/// Tensors with shapes and no elements, for the required inputs and the optional ones that `shapes` names.
std::vector<NamedTensor> stand_ins(const ModelInfo& info, const Interface& interface,
                                   std::map<std::string, std::vector<std::int64_t>> shapes) {
  for (const ValueInfo& input : info.inputs) {
    if (shapes.contains(input.name)) continue;
    if (!input.shape) {
      fail(ErrorKind::kInvalidArgument,
           "the plan depends on the rank of input {}, which the file leaves open; give its shape", quote(input.name));
    }
    std::vector<std::int64_t>& shape = shapes[input.name];
    for (const DeclaredDim& dim : *input.shape) shape.push_back(dim.extent.value_or(1));
  }
  std::vector<NamedTensor> inputs;
  inputs.reserve(shapes.size());
  for (const auto& [name, shape] : shapes) {
    inputs.push_back({name, Tensor(interface.input(name).dtype.value_or(DType::kFloat32), shape, nullptr, nullptr)});
  }
  return inputs;
}

/// The plan that a run on inputs of these shapes would reach, as far as their shapes alone decide.
Plan plan_for(const Model& model, const Feed& feed, const Target& target, Explanation& explanation) {
  return replan_until_served({feed.assumptions}, [&](const PlanRequest& request) -> OrReplan<Plan> {
    Plan plan = specialise(model.parsed(), request.assumptions, request.applied_to(target));
    if (!Ties(*plan.graph).hold_for(feed.tensors)) return Replan{Replan::Reason::kUnequalExtents};
    const OrReplan<DryRun> run = dry_run(plan, feed.tensors);
    if (const auto* replan = std::get_if<Replan>(&run)) return *replan;
    explanation.arena_bytes = std::get<DryRun>(run).arena_bytes;
    explanation.arena_problem = std::get<DryRun>(run).problem;
    return plan;
  });
}

cuda::KernelListing list_cpu_kernels(const Plan& plan) {
  cuda::KernelListing listing;
  for (const Kernel& kernel : plan.kernels) {
    listing.kernels.push_back({cpu::kind_of(kernel), "on the CPU"});
  }
  return listing;
}

std::vector<ExplainedNode> nodes_of(const Plan& plan, const std::vector<int>& sources) {
  std::vector<ExplainedNode> nodes;
  nodes.reserve(sources.size());
  for (const int source : sources)
    nodes.push_back({plan.graph->sources[source].name, plan.graph->sources[source].op_type});
  return nodes;
}

ExplainedNode first_node_of(const Plan& plan, Value value) {
  return value->sources.empty() ? ExplainedNode{} : nodes_of(plan, value->sources).front();
}

/// Whether it is what is left of an ONNX product or convolution that no matrix kernel took.
bool sums_products(const Plan& plan, Value value) {
  if (!value->is<prim::Reduce>()) return false;
  Value terms = value->inputs[0];
  while (terms->is<prim::View, prim::Reshape, prim::Pad>() || terms->is_map(MapOp::kCast)) terms = terms->inputs[0];
  return terms->is_map(MapOp::kMul) &&
         std::ranges::any_of(value->sources, [&](int source) { return names_product(plan.graph->sources[source]); });
}

bool misses_tensor_cores(const Plan& plan, const Kernel& kernel) {
  if (!plan.target.is_gpu() || kernel.copies) return false;
  if (kernel.kind != Kernel::Kind::kAnchor)
    return std::ranges::any_of(kernel.members, [&](Value member) { return sums_products(plan, member); });
  if (byte_product_of(*kernel.head)) return false;
  if (const auto* layer = kernel.head->as<prim::Depthwise>(); layer != nullptr && !layer->conv) return true;
  const Precision precision = plan.target.precision_of(kernel.head->sources);
  return !cuda::card_of(plan.target).operand(kernel.head.dtype(), precision).uses_tensor_cores();
}

/// The node for which the step makes the host wait for counts, and why; null if their bounds serve.
std::pair<Value, std::string> need_for_counts(const Plan& plan, const cuda::KernelListing& listing, const Step& next,
                                              ShapeValues& values) {
  const auto is_open = [&](Slot slot) { return !values.is_settled(slot); };
  if (const auto* launch = std::get_if<step::Launch>(&next.action)) {
    const Value head = plan.kernels[launch->kernel].head;
    if (listing.kernels[launch->kernel].needs_counts) return {head, "its kernel takes a count only for its rows"};
    for (const int buffer : next.allocates) {
      const Slot bytes = plan.buffers[buffer].bytes;
      if (is_open(bytes) && values.most(bytes) > kMaxBoundedBytes)
        return {head, "a tensor's bound is too large to allocate"};
    }
  }
  if (const auto* check = std::get_if<step::Check>(&next.action); check != nullptr && is_open(check->condition))
    return {check->node, "the host checks an extent that depends on a count"};
  if (const auto* guard = std::get_if<step::Guard>(&next.action); guard != nullptr && is_open(guard->value))
    return {guard->node, "the plan depends on a count"};
  if (const auto* branch = std::get_if<step::If>(&next.action);
      branch != nullptr && branch->kernel < 0 && is_open(branch->condition))
    return {branch->node, "the driver has no conditional nodes"};
  const auto* turn = std::get_if<step::Turn>(&next.action);
  if (turn != nullptr && (is_open(turn->condition) || std::ranges::any_of(turn->values, is_open)))
    return {turn->node, "the host counts the loop's iterations"};
  return {};
}

void list_steps(const Plan& plan, const cuda::KernelListing& listing, const std::vector<Tensor>& inputs,
                Explanation& explanation) {
  Frame frame(plan);
  for (const InputSymbol& symbol : plan.graph->input_symbols)
    frame.values.set_symbol(symbol.symbol, symbol.is_element ? 1 : value_of(symbol, inputs));
  std::vector<int> awaited;
  std::set<int> mirrored;
  const auto list_kernel = [&](int index) {
    const Kernel& kernel = plan.kernels[index];
    explanation.kernels.push_back({listing.kernels[index].kind, listing.kernels[index].detail, describe(kernel.root),
                                   nodes_of(plan, kernel.sources), misses_tensor_cores(plan, kernel)});
    if (plan.target.is_gpu() && !kernel.copies && kernel.head->defined_count() >= 0)
      awaited.push_back(kernel.head->defined_count());
  };
  for (const Step& next : plan.steps) {
    if (const auto [node, reason] = need_for_counts(plan, listing, next, frame.values); node && !awaited.empty()) {
      explanation.readbacks.push_back({first_node_of(plan, node), reason});
      for (const int count : std::exchange(awaited, {})) {
        frame.values.await_count(count);
        frame.values.set_symbol(count, 1);
      }
    }
    if (const auto* launch = std::get_if<step::Launch>(&next.action)) {
      if (launch->phase == 0) list_kernel(launch->kernel);
    } else if (const auto* branch = std::get_if<step::If>(&next.action)) {
      if (branch->kernel >= 0) list_kernel(branch->kernel);
    } else if (const auto* readback = std::get_if<step::Readback>(&next.action)) {
      if (!readback->places.empty() && !mirrored.insert(readback->buffer).second) continue;
      explanation.readbacks.push_back(
          {first_node_of(plan, readback->node), readback->node->as<prim::Readback>()->reason});
    } else if (const auto* guard = std::get_if<step::Guard>(&next.action)) {
      explanation.guards.push_back({first_node_of(plan, guard->node), guard->node->as<prim::Guard>()->reason});
    }
  }
  const auto is_settled = [&](Slot extent) { return frame.values.is_settled(extent); };
  const auto has_shape = [&](const std::vector<Slot>& shape) { return std::ranges::all_of(shape, is_settled); };
  explanation.enqueue_waits =
      plan.target.is_gpu() && (!explanation.readbacks.empty() || !std::ranges::all_of(plan.output_shapes, has_shape));
}

}  // namespace

Explanation explain(const Model& model, const ExplainOptions& options) {
  Target target = target_to_explain(options);
  target.keep_fp32 = options.keep_fp32;
  onnx::require_supported(model.parsed());
  const Interface interface(model, Device::cpu());
  const std::vector<NamedTensor> inputs = stand_ins(model.info(), interface, options.shapes);

  Explanation explanation;
  explanation.target = target.is_gpu() ? target.accelerator->name() : "cpu";
  explanation.precision = target.asked_precision();
  for (const NamedTensor& input : inputs) explanation.shapes[input.name] = input.tensor.shape();

  const Feed feed = interface.arrange(inputs);
  Plan plan = plan_for(model, feed, target, explanation);
  const cuda::KernelListing listing =
      target.is_gpu() ? cuda::list_kernels(plan, options.compile) : list_cpu_kernels(plan);
  list_steps(plan, listing, feed.tensors, explanation);
  for (const auto& [source, reason] : plan.graph->unfused_attention)
    explanation.unfused_attention.push_back({nodes_of(plan, {source}).front(), reason});
  for (const auto& [source, reason] : plan.graph->float_layers)
    explanation.float_layers.push_back({nodes_of(plan, {source}).front(), reason});
  const auto turns = [](const Step& next) { return std::holds_alternative<step::Turn>(next.action); };
  explanation.is_one_graph = target.is_gpu() && explanation.readbacks.empty() &&
                             std::ranges::none_of(plan.steps, turns) &&
                             std::ranges::none_of(listing.kernels, &cuda::KernelListing::Entry::is_indirect);
  explanation.compilations = listing.compilations;
  explanation.setup_kernels = std::ranges::count_if(plan.kernels, &Kernel::is_setup);
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.home != Buffer::Home::kWeights) continue;
    explanation.weight_bytes += buffer.size.constant().value_or(0) * static_cast<std::int64_t>(size_of(buffer.dtype));
  }
  return explanation;
}

}  // namespace steppe
