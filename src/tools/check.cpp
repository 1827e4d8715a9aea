// A node's result is seen by making it an output of a copy of the model. That costs compilations and can undo a fusion,
// so the search looks first at the results that the real plan stores, and only then inside the kernel that went wrong.
#include "steppe/check.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "base/dtype.h"
#include "base/fail.h"
#include "onnx/node_order.h"
#include "onnx/node_selection.h"
#include "session/random_keys.h"
#include "steppe/device.h"
#include "tools/difference.h"
#include "tools/example_values.h"

namespace steppe {
namespace {

using onnx::NodeProto;
using Names = std::vector<std::string>;
using Nodes = std::vector<const NodeProto*>;

double default_tolerance(Precision precision) {
  // clang-format off
  switch (precision) {
    case Precision::kFp32: return 0.001;
    case Precision::kTf32: return 0.01;
    case Precision::kAuto:
    case Precision::kFp16: return 0.02;
    case Precision::kBf16: return 0.16;
  }
  // clang-format on
  return 0;
}

/// Of the results that one run brings back.
constexpr std::int64_t kMostBytesAtOnce = std::int64_t{1} << 29;
/// Each try at a remedy loads the model again.
constexpr int kMostLayersKept = 3;
constexpr int kMostOverflowsMended = 8;

bool rounds_operands(const NodeProto& node) {
  constexpr std::array kOperators{"Conv",      "ConvTranspose", "MatMul", "Gemm", "Einsum",
                                  "Attention", "LSTM",          "GRU",    "RNN"};
  return !node.domain.empty() || !onnx::subgraphs_of(node).empty() ||
         std::ranges::find(kOperators, node.op_type) != kOperators.end();
}

Model with_outputs(onnx::Model model, const Names& names) {
  model.graph.outputs.clear();
  model.info.outputs.clear();
  for (const std::string& name : names) {
    model.graph.outputs.push_back({{.name = name}});
    model.info.outputs.push_back({.name = name});
  }
  return Model(std::make_shared<const onnx::Model>(std::move(model)));
}

/// The model up to an If, and then one of its branches. The nodes from the If on stay, so that they can still be named,
/// but write nothing.
onnx::Model with_branch_inlined(const onnx::Model& whole, const Nodes& before, const onnx::GraphProto& branch) {
  onnx::Model model = whole;
  const std::set<const NodeProto*> earlier(before.begin(), before.end());
  for (std::size_t i = 0; i < whole.graph.nodes.size(); ++i) {
    if (!earlier.contains(&whole.graph.nodes[i])) model.graph.nodes[i].outputs.clear();
  }
  std::ranges::copy(branch.nodes, std::back_inserter(model.graph.nodes));
  std::ranges::copy(branch.initializers, std::back_inserter(model.graph.initializers));
  model.graph.outputs = branch.outputs;
  return model;
}

SessionOptions gpu_options(const Model& model, SessionOptions options) {
  if (options.device && !options.device->is_cuda()) {
    fail(ErrorKind::kInvalidArgument, "check compares a GPU with the CPU, so the device must be a GPU");
  }
  if (!options.device) {
    const std::optional<int> gpu = first_usable_gpu();
    if (!gpu) fail(ErrorKind::kDevice, "check needs a GPU, but none is usable: {}", system_info().problem);
    options.device = Device::cuda(*gpu);
  }
  // Spelled out, so that a kept If's nodes are still kept once its branch is inlined.
  for (const onnx::PlacedNode& kept : onnx::select_nodes(model.parsed(), std::exchange(options.keep_fp32, {}))) {
    onnx::for_each_within(*kept.node, [&](const NodeProto& node) { options.keep_fp32.push_back(node.name); });
  }
  return options;
}

class Checker {
 public:
  Checker(const Model& model, const std::vector<NamedTensor>& inputs, const CheckOptions& options)
      : model_(model), inputs_(inputs), options_(gpu_options(model, options.session)) {
    result_.device = options_.device.value();
    result_.precision = options_.precision;
    result_.tolerance = options.tolerance.value_or(default_tolerance(options_.precision));
    if (!(result_.tolerance >= 0)) {
      fail(ErrorKind::kInvalidArgument, "the tolerance is {}, but must be at least 0", result_.tolerance);
    }
  }

  CheckResult run() {
    expected_ = on_cpu(model_);
    const Outcome outcome = compare(model_, expected_);
    result_.outputs = outcome.differences;
    result_.failure = outcome.failure;
    result_.agrees = agrees(outcome);
    if (!result_.failure.empty()) {
      mend_failure();
    } else if (!result_.agrees) {
      list_kernels();
      search(model_.parsed(), 0);
    }
    return std::move(result_);
  }

 private:
  struct Outcome {
    std::vector<Difference> differences;
    std::string failure;
  };
  struct Parting {
    const NodeProto* node = nullptr;
    Difference difference;
  };

  bool is_within(const Difference& difference) const { return difference.error <= result_.tolerance; }
  bool agrees(const Outcome& outcome) const {
    return outcome.failure.empty() &&
           std::ranges::all_of(outcome.differences, [&](const Difference& one) { return is_within(one); });
  }

  std::vector<Tensor> on_cpu(const Model& model) const {
    return Session(model, {.device = Device::cpu(), .threads = options_.threads}).run(inputs_);
  }

  Outcome compare(const Model& model, const std::vector<Tensor>& expected, const Names& also_kept = {}) const {
    SessionOptions options = options_;
    std::ranges::copy(also_kept, std::back_inserter(options.keep_fp32));
    Outcome outcome;
    try {
      const std::vector<Tensor> got = Session(model, options).run(inputs_);
      for (std::size_t i = 0; i < got.size(); ++i) {
        outcome.differences.push_back(measure_difference(model.info().outputs[i].name, got[i], expected[i]));
      }
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kRunFailed) throw;
      outcome.failure = error.what();
    }
    return outcome;
  }

  const NodeProto* blamed_by(const std::string& failure) const {
    const NodeProto* blamed = nullptr;
    for (const NodeProto& outer : model_.parsed().graph.nodes) {
      onnx::for_each_within(outer, [&](const NodeProto& node) {
        if (failure.starts_with(describe(Source{node.name, node.op_type}) + ':')) blamed = &node;
      });
    }
    return blamed;
  }

  /// A value that overflowed at one node often does so again at the next.
  void mend_failure() {
    const NodeProto* node = blamed_by(result_.failure);
    if (node != nullptr) result_.node = {node->name, node->op_type};
    Names kept;
    while (options_.precision == Precision::kFp16 && node != nullptr && kept.size() < kMostOverflowsMended &&
           std::ranges::find(kept, node->name) == kept.end()) {
      kept.push_back(node->name);
      const Outcome outcome = compare(model_, expected_, kept);
      if (outcome.failure.empty()) {
        result_.keep_fp32 = kept;
        result_.mends_outputs = agrees(outcome);
      }
      node = blamed_by(outcome.failure);
    }
  }

  onnx::InputShapes input_shapes(bool with_optional) const {
    onnx::InputShapes shapes;
    const std::vector<ValueInfo>& required = model_.info().inputs;
    for (const NamedTensor& input : inputs_) {
      if (!with_optional && std::ranges::find(required, input.name, &ValueInfo::name) == required.end()) continue;
      shapes[input.name] = input.tensor.shape();
    }
    return shapes;
  }

  void list_kernels() {
    const ExplainOptions options{name_of(result_.device), options_.precision, input_shapes(true), false,
                                 options_.keep_fp32};
    kernels_ = explain(model_, options).kernels;
    std::erase_if(kernels_, [](const ExplainedKernel& kernel) { return kernel.nodes.empty(); });
  }

  /// The nodes whose results the real plan keeps in registers: in any kernel, or only in those that end at `last`.
  std::set<std::string_view> fused_nodes(const NodeProto* last = nullptr) const {
    std::set<std::string_view> names;
    for (const ExplainedKernel& kernel : kernels_) {
      if (last != nullptr && kernel.nodes.back().name != last->name) continue;
      for (const ExplainedNode& node : kernel.nodes) {
        if (node.op_type != "If" && node.op_type != "Loop") names.insert(node.name);
      }
    }
    for (const ExplainedKernel& kernel : kernels_) names.erase(kernel.nodes.back().name);
    return names;
  }

  /// Runs as far as `nodes`, which are in order, with as many of their results at a time as memory allows.
  std::optional<Parting> first_parting(const onnx::Model& model, const onnx::Inference& inference, const Nodes& nodes) {
    Evaluator examples = example_values(inference);
    for (auto next = nodes.begin(); next != nodes.end();) {
      Names names;
      Nodes writers;
      for (std::int64_t bytes = 0; next != nodes.end() && bytes < kMostBytesAtOnce; ++next) {
        for (const std::string& name : (*next)->outputs) {
          if (name.empty()) continue;
          const Value value = inference.values.at(&model.graph).at(name).only_form();
          if (value && (value->is_constant || value->is<prim::Known>())) continue;
          if (value) bytes += examples.of(value.size()) * static_cast<std::int64_t>(size_of(value.dtype()));
          names.push_back(name);
          writers.push_back(*next);
        }
      }
      if (names.empty()) break;
      const Model probe = with_outputs(model, names);
      const Outcome outcome = compare(probe, on_cpu(probe));
      for (std::size_t i = 0; i < outcome.differences.size(); ++i) {
        if (!is_within(outcome.differences[i])) return Parting{writers[i], outcome.differences[i]};
      }
    }
    return std::nullopt;
  }

  /// Looks at the model's nodes from number `first` on.
  void search(const onnx::Model& model, std::size_t first) {
    const onnx::Inference inference = onnx::infer(model, input_shapes(false));
    const Nodes order = onnx::nodes_in_order(model.graph);
    const auto those = [&](const std::set<std::string_view>& names, bool are_wanted) {
      Nodes nodes = order;
      std::erase_if(nodes, [&](const NodeProto* node) {
        return node < model.graph.nodes.data() + first || names.contains(node->name) != are_wanted;
      });
      return nodes;
    };
    std::optional<Parting> stored = first_parting(model, inference, those(fused_nodes(), false));
    // A kernel may end in a node that is not among these: one in a function, or in the other branch.
    if (!stored) stored = first_parting(model, inference, those(fused_nodes(), true));
    if (!stored) return;
    const Parting parting = first_parting(model, inference, those(fused_nodes(stored->node), true)).value_or(*stored);
    const NodeProto& node = *parting.node;
    result_.node = {node.name, node.op_type};
    result_.at_node = parting.difference;
    if (const onnx::GraphProto* branch = branch_taken(model, node)) {
      const Nodes before(order.begin(), std::ranges::find(order, &node));
      search(with_branch_inlined(model, before, *branch), model.graph.nodes.size());
    } else if (options_.precision != Precision::kFp32) {
      mend_rounding(model, order, parting);
    }
  }

  const onnx::GraphProto* branch_taken(const onnx::Model& model, const NodeProto& node) const {
    if (node.op_type != "If" || !node.domain.empty()) return nullptr;
    const bool holds = *on_cpu(with_outputs(model, {node.inputs.at(0)})).front().data_as<bool>();
    const auto branch =
        std::ranges::find(node.attributes, holds ? "then_branch" : "else_branch", &onnx::AttributeProto::name);
    return std::get<onnx::Subgraph>(branch->value).get();
  }

  /// The node, and the matrix nodes that lead to it with fewer than `layers` others in between.
  static Names with_matrices_before(const Nodes& order, const NodeProto& last, int layers) {
    std::unordered_map<std::string_view, int> layers_left;
    Names names;
    for (auto node = order.rbegin(); node != order.rend(); ++node) {
      int left = *node == &last ? layers : 0;
      for (const std::string& name : (*node)->outputs) left = std::max(left, name.empty() ? 0 : layers_left[name]);
      if (*node == &last || (left > 0 && rounds_operands(**node))) names.push_back((*node)->name);
      if (*node != &last && rounds_operands(**node)) --left;
      for (const std::string_view name : onnx::names_read(**node))
        layers_left[name] = std::max(layers_left[name], left);
    }
    std::ranges::reverse(names);
    return names;
  }

  /// A node that subtracts nearly equal numbers only shows the rounding of the matrix nodes before it.
  void mend_rounding(const onnx::Model& model, const Nodes& order, const Parting& parting) {
    const Model probe = with_outputs(model, {parting.difference.name});
    const std::vector<Tensor> expected = on_cpu(probe);
    Names tried;
    for (int layers = 0; layers <= kMostLayersKept; ++layers) {
      const Names kept = with_matrices_before(order, *parting.node, layers);
      if (std::exchange(tried, kept) == kept || !agrees(compare(probe, expected, kept))) continue;
      result_.keep_fp32 = kept;
      result_.mends_outputs = agrees(compare(model_, expected_, kept));
      return;
    }
  }

  const Model& model_;
  const std::vector<NamedTensor>& inputs_;
  SessionOptions options_;
  std::vector<Tensor> expected_;
  std::vector<ExplainedKernel> kernels_;
  CheckResult result_;
};

}  // namespace

CheckResult check(const Model& model, const std::vector<NamedTensor>& inputs, const CheckOptions& options) {
  const SharedRandomSeed seed;
  return Checker(model, inputs, options).run();
}

}  // namespace steppe
