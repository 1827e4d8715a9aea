#include "onnx/import.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "onnx/boundary.h"
#include "onnx/model.h"
#include "onnx/node_order.h"
#include "onnx/obstacles.h"
#include "onnx/ops/narrow.h"
#include "onnx/random_key.h"
#include "onnx/registry.h"

namespace steppe::onnx {
namespace {

constexpr int kMaxNesting = 128;
/// Functions that each call the next twice make a small file stand for any number of nodes.
constexpr std::size_t kMaxNodes = 1 << 21;

/// An error that names its node already.
struct NodeError : Error {
  NodeError(ErrorKind kind, const std::string& message, const NodeProto& node)
      : Error(kind, message), outermost(&node) {}

  /// The node of the main graph that failed, or that holds or calls the one that did.
  const NodeProto* outermost;
};

using Attributes = std::vector<OnnxNode::Attribute>;

/// What the nodes of one graph or function can see.
struct Scope {
  Scope* outer = nullptr;
  int opset = 0;
  int depth = 0;
  std::string prefix;    ///< For the names of a function's nodes.
  Attributes arguments;  ///< Those of the function's caller, then its defaults.
  /// A null value is an input that the function's caller left out.
  std::unordered_map<std::string_view, OnnxValue> values;
  std::unordered_map<std::string_view, const TensorProto*> initializers;
};

bool is_placeholder(std::string_view name) {
  constexpr std::array kPlaceholders{"", "?", "*", "_", "-1", "None", "none", "null", "unk", "unknown", "dynamic"};
  return std::find(kPlaceholders.begin(), kPlaceholders.end(), name) != kPlaceholders.end();
}

Attributes attributes_of(const NodeProto& node, const Scope& scope) {
  Attributes attributes;
  for (const AttributeProto& attribute : node.attributes) {
    const auto argument = std::find_if(scope.arguments.begin(), scope.arguments.end(),
                                       [&](const auto& candidate) { return candidate.name == attribute.reference; });
    if (attribute.reference.empty()) {
      attributes.push_back({attribute.name, &attribute});
    } else if (argument != scope.arguments.end()) {
      attributes.push_back({attribute.name, argument->proto});
    }
  }
  return attributes;
}

std::string describe_inputs(const NodeProto& node, const OnnxValues& inputs) {
  std::string text;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index]) continue;
    text += fmt::format("{}{} {}", text.empty() ? "\n  inputs: " : ", ", printable(node.inputs[index]),
                        describe(inputs[index]));
  }
  return text;
}

/// The narrow type of the first input, if the operator only rearranges that input's elements. The type is then taken
/// off the inputs, for the lowering's results to get.
const NarrowType* take_narrow_type(const NodeProto& node, OnnxValues& inputs) {
  constexpr std::array kRearranging{"Concat", "Expand",  "Flatten", "Gather",    "Reshape",  "Slice",
                                    "Split",  "Squeeze", "Tile",    "Transpose", "Unsqueeze"};
  if (inputs.empty() || !node.domain.empty() || std::ranges::count(kRearranging, node.op_type) == 0) return nullptr;
  const NarrowType* type = std::exchange(inputs[0].narrow, nullptr);
  for (std::size_t i = 1; type != nullptr && node.op_type == "Concat" && i < inputs.size(); ++i) {
    if (std::exchange(inputs[i].narrow, nullptr) != type) invalid("the inputs differ in type, but must not.");
  }
  return type;
}

class Importer {
 public:
  Importer(const Model& model, const Assumptions& assumptions, Graph& graph)
      : model_(model), assumptions_(assumptions), graph_(graph), builder_(graph, assumptions.guards) {}

  void run() {
    Scope scope = add_inputs();
    if (model_.graph.outputs.empty()) invalid("the model has no outputs, but needs at least one.");
    interpret_inputs(scope);
    const OnnxValues values = lower_graph(model_.graph, scope);
    Values outputs;
    Values shapes;
    for (std::size_t index = 0; index < values.size(); ++index) {
      const Values tensors = value_for_caller(builder_, model_.info.outputs[index], values[index]);
      outputs.push_back(tensors[0]);
      shapes.insert(shapes.end(), tensors.begin() + 1, tensors.end());
    }
    outputs.insert(outputs.end(), shapes.begin(), shapes.end());
    graph_.outputs = outputs;
  }

  void run_by_node(const std::function<void(Builder&, const NodeLowering&)>& walk) {
    const int opset = add_inputs().opset;
    walk(builder_, [&](const NodeProto& node, const OnnxValues& inputs) {
      Scope scope{.opset = opset};
      for (std::size_t i = 0; i < inputs.size(); ++i) scope.values[node.inputs[i]] = inputs[i];
      lower_node(node, scope);
      Values outputs;
      for (const std::string& name : node.outputs) {
        const OnnxValue output = name.empty() ? OnnxValue() : look_up(name, scope);
        if (!output.is_plain()) unsupported("{} is {}, whose shape is not followed.", quote(name), describe(output));
        outputs.push_back(output.tensor);
      }
      return outputs;
    });
  }

 private:
  Scope add_inputs() {
    Scope scope{.opset = static_cast<int>(model_.opset())};
    for (const ValueInfo& input : model_.info.inputs) scope.values[input.name] = add_input(input);
    const std::vector<ValueInfo>& optional = model_.info.optional_inputs;
    for (const std::string& name : assumptions_.replaced_defaults) {
      const auto input = std::find_if(optional.begin(), optional.end(), [&](const auto& i) { return i.name == name; });
      expect(input != optional.end(), "only an optional input replaces a default");
      scope.values[name] = add_input(*input);
    }
    if (needs_random_key(model_)) add_random_key(builder_);
    return scope;
  }

  /// Replaces the tensors that a caller feeds by the values that they stand for.
  void interpret_inputs(Scope& scope) {
    for (const std::vector<ValueInfo>* inputs : {&model_.info.inputs, &model_.info.optional_inputs}) {
      for (const ValueInfo& input : *inputs) {
        const bool is_container = input.container != Container::kNone && input.container != Container::kShapes;
        if ((!is_container && input.narrow_type == 0) || !scope.values.contains(input.name)) continue;
        builder_.set_sources({static_cast<int>(graph_.sources.size())});
        graph_.sources.push_back({input.name, "Input"});
        const Value shapes = is_container ? scope.values.at(shapes_name(input.name)).tensor : Value();
        OnnxValue& value = scope.values.at(input.name);
        value = value_from_caller(builder_, input, value.tensor, shapes);
      }
    }
  }

  Value add_input(const ValueInfo& input) {
    const auto rank = assumptions_.ranks.find(input.name);
    expect(input.dtype && (input.shape || rank != assumptions_.ranks.end()), "each input has a type and a rank");
    if (const auto fed = assumptions_.scalar_ranks.find(input.name); fed != assumptions_.scalar_ranks.end()) {
      return builder_.input(input.name, *input.dtype, Shape(fed->second, 1));
    }
    Shape shape;
    const bool is_open = rank != assumptions_.ranks.end();
    for (const DeclaredDim& dim : is_open ? std::vector<DeclaredDim>(rank->second) : *input.shape) {
      const int axis = static_cast<int>(shape.size());
      if (dim.extent && *dim.extent >= 0) {
        shape.emplace_back(*dim.extent);
      } else if (is_placeholder(dim.name) || !assumptions_.tie_named_dimensions) {
        shape.push_back(builder_.input_dimension(axis, fmt::format("{}.shape[{}]", printable(input.name), axis)));
      } else {
        Dim& named = named_dims_[dim.name];
        if (named.is_constant()) named = builder_.input_dimension(axis, printable(dim.name));
        shape.push_back(named);
      }
    }
    return builder_.input(input.name, *input.dtype, std::move(shape));
  }

  OnnxValue look_up(const std::string& name, Scope& innermost) {
    for (Scope* scope = &innermost; scope != nullptr; scope = scope->outer) {
      if (const auto found = scope->values.find(name); found != scope->values.end()) return found->second;
      const auto found = scope->initializers.find(name);
      if (found == scope->initializers.end()) continue;
      const TensorProto& initializer = *found->second;
      if (!initializer.tensor && !initializer.packed) {
        unsupported("{} has the element type {}, which is not supported.", quote(name),
                    element_type_name(initializer.element_type));
      }
      return constant_from(builder_, initializer);
    }
    invalid("the value {} is needed, but no input, initializer or node gives it.", quote(name));
  }

  OnnxValues lower_graph(const GraphProto& graph, Scope& scope) {
    if (scope.depth > kMaxNesting) invalid("functions and subgraphs nest more than {} deep.", kMaxNesting);
    for (const TensorProto& initializer : graph.initializers) scope.initializers[initializer.name] = &initializer;
    for (const NodeProto* node : nodes_in_order(graph)) lower_node(*node, scope);
    OnnxValues outputs;
    for (const ValueInfoProto& output : graph.outputs) outputs.push_back(look_up(output.info.name, scope));
    return outputs;
  }

  void lower_node(const NodeProto& node, Scope& scope) {
    const int source = static_cast<int>(graph_.sources.size());
    graph_.sources.push_back({scope.prefix + node.name, node.op_type});
    OnnxValues inputs;
    const auto located = [&](ErrorKind kind, std::string_view reason) {
      return NodeError(kind,
                       fmt::format("{} (opset {}): {}{}", describe(graph_.sources[source]), scope.opset, reason,
                                   describe_inputs(node, inputs)),
                       node);
    };
    try {
      if (graph_.sources.size() > kMaxNodes) unsupported("the model expands to more than {} nodes.", kMaxNodes);
      builder_.set_sources({source});
      for (const std::string& name : node.inputs) inputs.push_back(name.empty() ? OnnxValue() : look_up(name, scope));
      const FunctionProto* function = model_.function_of(node);
      bind(node, function != nullptr ? call(*function, node, inputs, scope) : lower_operator(node, inputs, scope),
           scope);
    } catch (NodeError& error) {
      error.outermost = &node;
      throw;
    } catch (const Error& error) {
      throw located(error.kind(), error.what());
    }
  }

  OnnxValues lower_operator(const NodeProto& proto, OnnxValues inputs, Scope& scope) {
    const Operator* entry = find_operator(proto.domain, proto.op_type);
    if (entry == nullptr) unsupported("the operator is not supported.");
    const NarrowType* narrow = take_narrow_type(proto, inputs);
    OnnxNode node(proto, scope.opset, assumptions_.regular_shapes, std::move(inputs), attributes_of(proto, scope),
                  [&](const GraphProto& subgraph, const OnnxValues& arguments) {
                    Scope inner{&scope, scope.opset, scope.depth + 1, scope.prefix, scope.arguments};
                    for (std::size_t i = 0; i < arguments.size(); ++i)
                      inner.values[subgraph.inputs[i].info.name] = arguments[i];
                    return lower_graph(subgraph, inner);
                  });
    OnnxValues outputs = entry->lower(builder_, node);
    node.require_all_read();
    for (OnnxValue& output : outputs) {
      if (narrow != nullptr) output.narrow = narrow;
    }
    return outputs;
  }

  OnnxValues call(const FunctionProto& function, const NodeProto& node, const OnnxValues& inputs, const Scope& caller) {
    const std::vector<ValueInfoProto>& parameters = function.body.inputs;
    if (inputs.size() > parameters.size()) {
      invalid("it has {} inputs, but the function takes {}.", inputs.size(), parameters.size());
    }
    Scope scope{nullptr, static_cast<int>(function.opset_or(caller.opset)), caller.depth + 1,
                caller.prefix + node.name + '/', attributes_of(node, caller)};
    for (const AttributeProto& fallback : function.defaults) scope.arguments.push_back({fallback.name, &fallback});
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      scope.values[parameters[index].info.name] = index < inputs.size() ? inputs[index] : OnnxValue();
    }
    return lower_graph(function.body, scope);
  }

  static void bind(const NodeProto& node, const OnnxValues& outputs, Scope& scope) {
    for (std::size_t index = 0; index < node.outputs.size(); ++index) {
      const std::string& name = node.outputs[index];
      if (name.empty()) continue;
      if (index >= outputs.size() || !outputs[index]) {
        invalid("it names an output {} ({}), but the operator gives none here.", index, quote(name));
      }
      if (const Value tensor = outputs[index].tensor; tensor && tensor.rank() > kMaxRank) {
        unsupported("its result has rank {}, but the most is {}.", tensor.rank(), kMaxRank);
      }
      if (scope.initializers.contains(name) || !scope.values.emplace(name, outputs[index]).second) {
        invalid("it writes {}, which is already an input or an initializer.", quote(name));
      }
    }
  }

  const Model& model_;
  const Assumptions& assumptions_;
  Graph& graph_;
  Builder builder_;
  std::unordered_map<std::string, Dim> named_dims_;
};

}  // namespace

std::unique_ptr<Graph> import_graph(const Model& model, const Assumptions& assumptions) {
  auto graph = std::make_unique<Graph>();
  try {
    Importer(model, assumptions, *graph).run();
  } catch (const UnknownGuard&) {
    expect(graph->is_partial, "a graph that stops at a guard is partial");
  }
  return graph;
}

std::vector<Obstacle> import_obstacles(const Model& model) {
  // An input of unknown rank is tried as a scalar, which may be impossible through no fault of the model's.
  Assumptions assumptions{.tie_named_dimensions = false};
  for (const ValueInfo& input : model.info.inputs) {
    if (!input.dtype) return {};
    if (!input.shape) assumptions.ranks[input.name] = 0;
  }
  try {
    if (!model.graph.outputs.empty()) import_graph(model, assumptions);
  } catch (const NodeError& error) {
    if (error.kind() != ErrorKind::kUnsupported && !assumptions.ranks.empty()) return {};
    const std::string_view text = error.what();
    return {{static_cast<std::size_t>(error.outermost - model.graph.nodes.data()),
             std::string(text.substr(0, text.find('\n')))}};
  }
  return {};
}

std::unique_ptr<Graph> import_by_node(const Model& model, const Assumptions& assumptions,
                                      const std::function<void(Builder&, const NodeLowering&)>& walk) {
  auto graph = std::make_unique<Graph>();
  Importer(model, assumptions, *graph).run_by_node(walk);
  return graph;
}

}  // namespace steppe::onnx
