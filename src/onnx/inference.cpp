#include "onnx/inference.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/suggest.h"
#include "onnx/import.h"
#include "onnx/node.h"
#include "onnx/node_order.h"
#include "onnx/node_selection.h"
#include "onnx/ops/narrow.h"

namespace steppe::onnx {
namespace {

/// Of one value, and of one node's inputs taken together. A Loop may add an axis in each iteration.
constexpr std::size_t kMaxForms = 4;
constexpr std::size_t kMaxCombinations = 64;
/// A Loop's body is followed until its shapes settle, so nested ones multiply.
constexpr std::int64_t kMaxVisits = 1 << 21;

using Results = std::vector<Inferred>;

struct InferenceScope {
  const GraphProto& graph;
  InferredValues& values;
  InferenceScope* outer = nullptr;
  std::unordered_map<std::string_view, const TensorProto*> initializers;
};

/// What a Loop carries, at any iteration. An extent that changes is missing.
struct Carried {
  Inferred initial;
  std::vector<std::vector<std::optional<Dim>>> patterns;

  /// Makes the patterns cover `next`, and says whether that changed them.
  bool widen(const Inferred& next) {
    if (initial.forms.empty()) return false;
    bool changed = false;
    for (const Value form : next.forms) {
      const auto known = std::ranges::find_if(patterns, [&](const auto& one) { return one.size() == form.rank(); });
      if (known == patterns.end()) {
        patterns.emplace_back(form.rank());
        changed = true;
        continue;
      }
      for (int axis = 0; axis < form.rank(); ++axis) {
        if (!(*known)[axis] || (*known)[axis] == form.dim(axis)) continue;
        (*known)[axis].reset();
        changed = true;
      }
    }
    if (!next.forms.empty() && patterns.size() <= kMaxForms) return changed;
    initial = {{}, next.forms.empty() ? next.problem : "its rank changes from one iteration of a Loop to the next"};
    patterns.clear();
    return true;
  }
};

const GraphProto& subgraph_named(const NodeProto& node, std::string_view name) {
  const auto found = std::ranges::find(node.attributes, name, &AttributeProto::name);
  const auto* subgraph = found == node.attributes.end() ? nullptr : std::get_if<Subgraph>(&found->value);
  if (subgraph == nullptr) invalid("{}: it needs the graph {}.", describe(Source{node.name, node.op_type}), name);
  return **subgraph;
}

const Inferred* first_impossible(const Results& results) {
  const auto found = std::ranges::find_if(results, &Inferred::is_impossible);
  return found == results.end() ? nullptr : &*found;
}

std::optional<Bits> constant_of(const Inferred& value) {
  return value.only_form() ? uniform_constant(value.only_form()) : std::nullopt;
}

class Walker {
 public:
  Walker(Builder& builder, const NodeLowering& lower, Inference& inference)
      : b_(builder), lower_(lower), inference_(inference) {}

  Results walk(const GraphProto& graph, const InferredValues& inputs, InferenceScope* outer) {
    InferenceScope scope{graph, inference_.values[&graph] = inputs, outer};
    for (const TensorProto& initializer : graph.initializers) scope.initializers[initializer.name] = &initializer;
    for (const NodeProto* node : nodes_in_order(graph, /*with_unused=*/true)) {
      if (++visits_ > kMaxVisits) unsupported("the model's Loops nest too deep for their shapes to be followed.");
      const Results results = infer_node(*node, scope);
      for (std::size_t i = 0; i < node->outputs.size(); ++i) {
        if (!node->outputs[i].empty()) scope.values[node->outputs[i]] = results[i];
      }
    }
    Results outputs;
    for (const ValueInfoProto& output : graph.outputs) {
      outputs.push_back(look_up(output.info.name, scope));
      outputs.back().narrow_weight = {};
    }
    return outputs;
  }

 private:
  /// The symbols that stand for "this extent or that one", at one node.
  using Choices = std::map<std::pair<Digest, Digest>, Dim>;

  Dim new_extent() { return b_.input_dimension(0, {}); }
  Value opaque(DType dtype, Shape shape) { return b_.input("a subgraph's value", dtype, std::move(shape)); }

  Inferred look_up(std::string_view name, InferenceScope& scope) {
    if (const auto found = scope.values.find(name); found != scope.values.end()) return found->second;
    const auto initializer = scope.initializers.find(name);
    Inferred value{{}, fmt::format("no input, initializer or node gives the value {}.", quote(name)), true};
    if (initializer != scope.initializers.end()) {
      const std::optional<Tensor>& tensor = initializer->second->tensor;
      value = tensor ? Inferred{{b_.constant(*tensor)}} : Inferred{{}, "its element type is not supported"};
      if (initializer->second->packed) {
        value = {.problem = "it is of a narrow type", .narrow_weight = constant_from(b_, *initializer->second)};
      }
    } else if (scope.outer != nullptr) {
      value = look_up(name, *scope.outer);
    }
    return scope.values[name] = value;
  }

  void add_form(Inferred& value, Value form, Choices& choices) {
    const auto peer = std::ranges::find(value.forms, form.rank(), &Value::rank);
    if (peer == value.forms.end()) return value.forms.push_back(form);
    if (*peer == form) return;
    Shape shape = form.shape();
    for (int axis = 0; axis < form.rank(); ++axis) {
      if (shape[axis] == peer->dim(axis)) continue;
      Dim& either = choices[{peer->dim(axis).digest(), shape[axis].digest()}];
      if (either.is_constant()) either = new_extent();
      shape[axis] = either;
    }
    *peer = opaque(form.dtype(), std::move(shape));
  }

  Results infer_node(const NodeProto& node, InferenceScope& scope) {
    const bool has_optional_scope = node.op_type == "If" || node.op_type == "Loop";
    for (const std::string_view name : names_read(node)) {
      if (name.empty()) continue;
      const Inferred value = look_up(name, scope);
      if (value.is_impossible && !has_optional_scope) return Results(node.outputs.size(), value);
    }
    Results inputs;
    for (const std::string& name : node.inputs) {
      inputs.push_back(name.empty() ? Inferred{{Value()}} : look_up(name, scope));
    }
    if (const Inferred* impossible = first_impossible(inputs)) return Results(node.outputs.size(), *impossible);
    if (subgraphs_of(node).empty()) return infer_operator(node, inputs);
    Results results = node.op_type == "If"     ? infer_if(node, inputs, scope)
                      : node.op_type == "Loop" ? infer_loop(node, inputs, scope)
                                               : Results();
    if (const Inferred* impossible = first_impossible(results)) return Results(node.outputs.size(), *impossible);
    results.resize(node.outputs.size(), {{}, describe(Source{node.name, node.op_type}) + ": its shapes are not known"});
    return results;
  }

  /// Lowers the node for each combination of its inputs' forms. Those that are certain to fail drop out.
  Results infer_operator(const NodeProto& node, const Results& inputs) {
    const auto all = [&](const Inferred& result) { return Results(node.outputs.size(), result); };
    const std::string title = describe(Source{node.name, node.op_type});
    std::size_t combinations = 1;
    for (const Inferred& input : inputs) {
      if (input.narrow_weight) continue;
      if (input.forms.empty()) return all(input);
      combinations *= input.forms.size();
      if (combinations > kMaxCombinations) return all({{}, title + ": its inputs have too many possible ranks"});
    }
    Results results(node.outputs.size());
    std::string failure;
    bool has_result = false;
    Choices choices;
    for (std::size_t combination = 0; combination < combinations; ++combination) {
      OnnxValues chosen;
      for (std::size_t rest = combination; const Inferred& input : inputs) {
        if (input.narrow_weight) {
          chosen.push_back(input.narrow_weight);
          continue;
        }
        chosen.emplace_back(input.forms[rest % input.forms.size()]);
        rest /= input.forms.size();
      }
      try {
        const Values outputs = lower_(node, chosen);
        for (std::size_t i = 0; i < outputs.size(); ++i) {
          if (outputs[i]) add_form(results[i], outputs[i], choices);
        }
        has_result = true;
      } catch (const UnknownGuard&) {
        return all({{}, title + ": its rank, axes or window depend on the inputs"});
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::kInvalidModel) return all({{}, error.what()});
        failure = error.what();
      }
    }
    return has_result ? results : all({{}, failure, true});
  }

  Results infer_if(const NodeProto& node, const Results& inputs, InferenceScope& scope) {
    Results first = walk(subgraph_named(node, "then_branch"), {}, &scope);
    Results second = walk(subgraph_named(node, "else_branch"), {}, &scope);
    if (inputs.size() != 1 || node.inputs[0].empty() || first.size() != second.size()) return {};
    if (const std::optional<Bits> condition = constant_of(inputs[0])) return *condition != 0 ? first : second;
    if (first_impossible(second) != nullptr) return first;
    if (first_impossible(first) != nullptr) return second;
    Choices choices;
    for (std::size_t i = 0; i < first.size(); ++i) {
      if (first[i].forms.empty()) continue;
      if (second[i].forms.empty()) first[i] = second[i];
      for (const Value form : second[i].forms) add_form(first[i], form, choices);
    }
    return first;
  }

  Inferred any_iteration(const Carried& carried) {
    Inferred value{{}, carried.initial.problem};
    for (const auto& pattern : carried.patterns) {
      Shape shape;
      for (const std::optional<Dim>& dim : pattern) shape.push_back(dim ? *dim : new_extent());
      value.forms.push_back(opaque(carried.initial.forms.front().dtype(), std::move(shape)));
    }
    return value;
  }

  /// The iterations' values, stacked. An extent made of the body's own symbols means nothing outside it.
  Inferred stacked(const Inferred& slice, const Dim& iterations, int first_inner_symbol) {
    Inferred value{{}, slice.problem};
    for (const Value form : slice.forms) {
      Shape shape{iterations};
      for (const Dim& dim : form.shape()) {
        bool is_inner = false;
        for_each_symbol(dim, [&](const ExprNode& symbol) { is_inner = is_inner || symbol.id >= first_inner_symbol; });
        shape.push_back(is_inner ? new_extent() : dim);
      }
      value.forms.push_back(opaque(form.dtype(), std::move(shape)));
    }
    return value;
  }

  Dim count_iterations(const NodeProto& node, const Results& inputs, const Inferred& goes_on) {
    const bool never_breaks = (node.inputs[1].empty() || constant_of(inputs[1]) == 1) && constant_of(goes_on) == 1;
    const Value most = inputs[0].only_form();
    return never_breaks && most && most->elements.size() == 1 ? max(most->elements[0], 0) : new_extent();
  }

  Results infer_loop(const NodeProto& node, const Results& inputs, InferenceScope& scope) {
    const GraphProto& body = subgraph_named(node, "body");
    const bool lacks_value = node.inputs.size() < 2 || std::count(node.inputs.begin() + 2, node.inputs.end(), "") > 0;
    if (lacks_value || body.inputs.size() != inputs.size() || body.outputs.size() + 1 < inputs.size()) return {};
    std::vector<Carried> carried;
    for (std::size_t i = 2; i < inputs.size(); ++i) {
      carried.push_back({inputs[i]});
      for (const Value form : inputs[i].forms)
        carried.back().patterns.emplace_back(form.shape().begin(), form.shape().end());
    }
    // ONNX Runtime gives the counter and the condition the rank that the body declares.
    const auto declared = [&](int input) {
      return Shape(body.inputs[input].info.shape && !body.inputs[input].info.shape->empty() ? 1 : 0, 1);
    };
    const int first_inner_symbol = b_.graph().symbol_count;
    Results outputs;
    for (bool changed = true; changed;) {
      InferredValues parameters{{body.inputs[0].info.name, {{opaque(DType::kInt64, declared(0))}}},
                                {body.inputs[1].info.name, {{b_.known(DType::kBool, declared(1), {1})}}}};
      for (std::size_t i = 0; i < carried.size(); ++i)
        parameters[body.inputs[i + 2].info.name] = any_iteration(carried[i]);
      outputs = walk(body, parameters, &scope);
      changed = false;
      if (first_impossible(outputs) != nullptr) break;
      for (std::size_t i = 0; i < carried.size(); ++i) changed = carried[i].widen(outputs[i + 1]) || changed;
    }
    Results results;
    for (const Carried& one : carried) results.push_back(any_iteration(one));
    const Dim iterations = count_iterations(node, inputs, outputs[0]);
    for (std::size_t i = carried.size() + 1; i < outputs.size(); ++i) {
      results.push_back(stacked(outputs[i], iterations, first_inner_symbol));
    }
    return results;
  }

  Builder& b_;
  const NodeLowering& lower_;
  Inference& inference_;
  std::int64_t visits_ = 0;
};

void fix_shape(ValueInfo& input, const std::vector<std::int64_t>& shape) {
  bool fits = !input.shape || input.shape->size() == shape.size();
  std::vector<DeclaredDim> dims;
  for (std::size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = shape[axis] >= 0 && (!input.shape || (*input.shape)[axis].extent.value_or(shape[axis]) == shape[axis]);
    dims.push_back({shape[axis], {}});
  }
  if (!fits) {
    fail(ErrorKind::kInvalidArgument, "input {} is given as {}, but must be {}", quote(input.name),
         describe(input.dtype.value(), shape), describe(input));
  }
  input.shape = std::move(dims);
}

/// All that lowering single nodes needs of a model: its inputs, opset and functions.
Model with_input_shapes(const Model& model, const InputShapes& shapes) {
  Model shaped{model.storage, model.info, {}, model.functions};
  std::vector<ValueInfo>& inputs = shaped.info.inputs;
  for (const auto& [name, shape] : shapes) {
    const auto input = std::ranges::find(inputs, name, &ValueInfo::name);
    if (input == inputs.end()) {
      fail(ErrorKind::kInvalidArgument, "the model has no input {} to give a shape; its inputs are {}{}", quote(name),
           list_names(inputs), did_you_mean_one_of(name, inputs));
    }
    fix_shape(*input, shape);
  }
  for (const ValueInfo& input : inputs) {
    if (input.shape) continue;
    fail(ErrorKind::kInvalidArgument, "the file leaves the rank of input {} open; give its shape", quote(input.name));
  }
  return shaped;
}

}  // namespace

Inference infer(const Model& model, const InputShapes& shapes) {
  model.storage.require_unchanged();
  require_supported(model);
  for (const ValueInfo& input : model.info.inputs) {
    if (input.container == Container::kNone && input.narrow_type == 0) continue;
    unsupported("shapes are followed only from plain tensors, which input {} is not.", quote(input.name));
  }
  const Model shaped = with_input_shapes(model, shapes);
  std::string problem;
  // A file may use one name for extents that can never be equal.
  for (const bool ties : {true, false}) {
    Inference inference;
    Results outputs;
    inference.graph =
        import_by_node(shaped, {.tie_named_dimensions = ties}, [&](Builder& b, const NodeLowering& lower) {
          inference.input_symbol_count = b.graph().symbol_count;
          InferredValues inputs;
          for (std::size_t i = 0; i < model.info.inputs.size(); ++i)
            inputs[model.info.inputs[i].name] = {{b.graph().inputs[i]}};
          outputs = Walker(b, lower, inference).walk(model.graph, inputs, nullptr);
        });
    if (first_impossible(outputs) == nullptr) return inference;
    problem = first_impossible(outputs)->problem;
  }
  throw Error(shapes.empty() ? ErrorKind::kInvalidModel : ErrorKind::kInvalidArgument, problem);
}

}  // namespace steppe::onnx
