// Finds all that a model needs and Steppe lacks, so that one error can list it.
#include <algorithm>

#include "onnx/import.h"
#include "onnx/model.h"
#include "onnx/obstacles.h"
#include "onnx/registry.h"

namespace steppe::onnx {
namespace {

constexpr int kMaxCallDepth = 64;
constexpr std::string_view kOwnOperators =
    " An operator of your own can be supplied as an ONNX function: with functions= in Python, Model::with_functions in "
    "C++, or --functions.";

class Survey {
 public:
  explicit Survey(const Model& model) : model_(model) {}

  void visit(const GraphProto& graph, std::int64_t opset, int depth) {
    for (const TensorProto& initializer : graph.initializers) {
      if (!initializer.tensor && !initializer.packed) foreign_tensors_[initializer.name] = initializer.element_type;
    }
    for (const NodeProto& node : graph.nodes) {
      if (const FunctionProto* function = model_.function_of(node)) {
        if (depth > kMaxCallDepth) invalid("the model's functions call each other more than {} deep.", kMaxCallDepth);
        if (seen_.insert(function).second) visit(function->body, function->opset_or(opset), depth + 1);
      } else if (const std::string reason = obstacle(node, opset); !reason.empty()) {
        lines += fmt::format("\n  {}: {}", describe(Source{node.name, node.op_type}), reason);
        ++node_count;
        lacks_operator = lacks_operator || find_operator(node.domain, node.op_type) == nullptr;
      }
      for (const AttributeProto& attribute : node.attributes) {
        if (const auto* subgraph = std::get_if<Subgraph>(&attribute.value)) visit(**subgraph, opset, depth);
      }
    }
  }

  void visit(const std::vector<ValueInfoProto>& values, std::string_view role) {
    for (const ValueInfoProto& value : values) {
      if (value.info.dtype || (value.other_type.empty() && role == "output")) continue;
      lines += fmt::format("\n  {} {}: it {}, but must be a tensor of numbers or bools", role, quote(value.info.name),
                           value.other_type.empty() ? "has no type" : "is " + value.other_type);
    }
  }

  std::string lines;
  int node_count = 0;
  bool lacks_operator = false;

 private:
  static std::string foreign_type(std::int64_t code) {
    return fmt::format("the element type {} is not supported", element_type_name(code));
  }

  /// Why the node cannot run, as far as that shows without its inputs' shapes. Empty if it can.
  std::string obstacle(const NodeProto& node, std::int64_t opset) const {
    const Operator* entry = find_operator(node.domain, node.op_type);
    if (entry == nullptr && !node.domain.empty() && !has_domain(node.domain)) {
      return fmt::format("operators of the domain {} are not supported", quote(node.domain));
    }
    if (entry == nullptr) return "the operator is not supported";
    if (node.domain.empty() && opset < entry->since) {
      return fmt::format("the operator is supported from opset {}, but the model imports opset {}", entry->since,
                         opset);
    }
    for (const std::string& input : node.inputs) {
      if (const auto found = foreign_tensors_.find(input); found != foreign_tensors_.end()) {
        return foreign_type(found->second);
      }
    }
    for (const AttributeProto& attribute : node.attributes) {
      const auto* tensor = std::get_if<TensorProto>(&attribute.value);
      if (tensor != nullptr && !tensor->tensor && !tensor->packed) return foreign_type(tensor->element_type);
      const auto* code = std::get_if<std::int64_t>(&attribute.value);
      const bool names_type = attribute.name == "to" || attribute.name == "dtype" || attribute.name == "output_dtype";
      if (names_type && code != nullptr && *code != 0 && !dtype_of(*code) && narrow_type_of(*code) == nullptr)
        return foreign_type(*code);
    }
    return {};
  }

  const Model& model_;
  std::set<const FunctionProto*> seen_;
  std::map<std::string_view, std::int64_t> foreign_tensors_;
};

}  // namespace

std::vector<Obstacle> missing_operators(const Model& model) {
  std::vector<Obstacle> obstacles;
  for (std::size_t place = 0; place < model.graph.nodes.size(); ++place) {
    Survey survey(model);
    survey.visit(GraphProto{.nodes = {model.graph.nodes[place]}}, model.opset(), 0);
    if (model.opset() > kNewestOpset) {
      obstacles.push_back({place, fmt::format("the newest opset that Steppe knows is {}", kNewestOpset)});
    } else if (survey.node_count > 0) {
      const std::size_t start = survey.lines.find_first_not_of("\n ");
      obstacles.push_back({place, survey.lines.substr(start, survey.lines.find('\n', start) - start)});
    }
  }
  return obstacles;
}

void require_supported(const Model& model) {
  if (model.opset() > kNewestOpset) {
    unsupported("the model uses opset {}, but the newest that Steppe knows is {}. Export it with an older one.",
                model.opset(), kNewestOpset);
  }
  Survey survey(model);
  survey.visit(model.graph, model.opset(), 0);
  survey.visit(model.graph.inputs, "input");
  survey.visit(model.graph.outputs, "output");
  if (survey.lines.empty()) return;
  const std::string nodes = fmt::format("{} node{} of ", survey.node_count, survey.node_count == 1 ? "" : "s");
  unsupported("Steppe cannot run {}this model (opset {}):{}\ndocs/operators.md lists what is supported.{}",
              survey.node_count == 0 ? "" : nodes, model.opset(), survey.lines,
              survey.lacks_operator ? kOwnOperators : "");
}

}  // namespace steppe::onnx
