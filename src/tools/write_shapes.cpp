#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "onnx/inference.h"
#include "onnx/node_selection.h"
#include "onnx/schema.h"
#include "onnx/writer.h"
#include "steppe/model_tools.h"
#include "tools/placeholder_nodes.h"

namespace steppe {
namespace {

using onnx::fields_of;
using onnx::Message;
namespace graph_field = onnx::graph_field;

/// One name for each expression, and one expression for each name: ONNX Runtime lets tensors share memory when the
/// names say that their sizes are equal.
class ExtentNames {
 public:
  ExtentNames(const ModelInfo& info, const onnx::Inference& inference) : input_symbols_(inference.input_symbol_count) {
    for (std::size_t i = 0; i < info.inputs.size(); ++i) {
      if (!info.inputs[i].shape) continue;
      for (int axis = 0; const DeclaredDim& declared : *info.inputs[i].shape) {
        const Dim& dim = inference.graph->inputs[i].dim(axis++);
        if (!dim.is_constant() && to_string(dim) == printable(declared.name)) adopt(dim, declared.name);
      }
    }
  }

  DeclaredDim declare(const Dim& dim) {
    if (dim.is_constant()) return {dim.offset(), {}};
    if (!names_.contains(dim)) invent(dim);
    return {std::nullopt, names_.at(dim)};
  }

  std::int64_t count() const { return std::ssize(names_); }

 private:
  static constexpr std::size_t kLongestFormula = 40;

  bool adopt(const Dim& dim, const std::string& name) {
    return !names_.contains(dim) && taken_.insert(name).second && names_.emplace(dim, name).second;
  }

  void invent(const Dim& dim) {
    bool follows_inputs = true;
    for_each_symbol(dim,
                    [&](const ExprNode& symbol) { follows_inputs = follows_inputs && symbol.id < input_symbols_; });
    if (follows_inputs) {
      const std::string formula = to_string(dim);
      if (formula.size() <= kLongestFormula && adopt(dim, formula)) return;
    }
    int& count = follows_inputs ? derived_count_ : data_count_;
    while (!adopt(dim, fmt::format("{}_{}", follows_inputs ? "derived" : "data", count))) ++count;
  }

  int input_symbols_;
  int derived_count_ = 0;
  int data_count_ = 0;
  std::unordered_map<Dim, std::string> names_;
  std::unordered_set<std::string> taken_;
};

std::string_view name_in(std::string_view value_info) {
  const std::vector<std::string_view> names = fields_of(value_info, onnx::kFirst);
  return names.empty() ? std::string_view() : names.back();
}

class Annotator {
 public:
  Annotator(const onnx::Model& model, const InputShapes& shapes)
      : model_(model), inference_(onnx::infer(model, shapes)), names_(model.info, inference_) {}

  /// `owner` is the node that holds the graph, unless that is the main one.
  std::string annotate(const onnx::GraphProto& graph, const onnx::PlacedNode& owner = {}) {
    Message result(graph.encoded,
                   {graph_field::kNode, graph_field::kInput, graph_field::kOutput, graph_field::kValueInfo});
    std::unordered_set<std::string_view> defaults;
    for (const onnx::TensorProto& initializer : graph.initializers) defaults.insert(initializer.name);
    for (const std::string_view input : fields_of(graph.encoded, graph_field::kInput)) {
      result.add(graph_field::kInput, defaults.contains(name_in(input)) ? std::string(input) : redeclare(graph, input));
    }
    add_nodes(graph, result);
    std::map<std::string_view, ValueInfo> replaced;
    for (std::size_t i = 0; const std::string_view output : fields_of(graph.encoded, graph_field::kOutput)) {
      const std::size_t index = i++;
      const std::string_view name = name_in(output);
      if (!find(graph, name).is_impossible) {
        result.add(graph_field::kOutput, redeclare(graph, output));
        continue;
      }
      if (!replaced.contains(name)) replaced[name] = add_placeholder(graph, index, owner, result);
      result.add(graph_field::kOutput, onnx::encode(replaced[name], output));
    }
    return result.take();
  }

  ShapesSummary finish() {
    summary_.symbols = names_.count();
    return std::move(summary_);
  }

 private:
  const onnx::Inferred& find(const onnx::GraphProto& graph, std::string_view name) const {
    static const onnx::Inferred kUnreached{{}, "no run reaches its graph"};
    const auto values = inference_.values.find(&graph);
    if (values == inference_.values.end()) return kUnreached;
    const auto found = values->second.find(name);
    return found == values->second.end() ? kUnreached : found->second;
  }

  ValueInfo declare(std::string_view name, const onnx::Inferred& value) {
    ValueInfo info{std::string(name), value.forms.front().dtype(), std::nullopt};
    if (const Value form = value.only_form()) {
      info.shape.emplace();
      for (const Dim& dim : form.shape()) info.shape->push_back(names_.declare(dim));
    }
    return info;
  }

  /// An input or output. ONNX requires a shape of those of the main graph, so there the file's stays if no other is
  /// known.
  std::string redeclare(const onnx::GraphProto& graph, std::string_view earlier) {
    const onnx::Inferred& value = find(graph, name_in(earlier));
    if (value.forms.empty() || (&graph == &model_.graph && !value.only_form())) return std::string(earlier);
    return onnx::encode(declare(name_in(earlier), value), earlier);
  }

  void add_nodes(const onnx::GraphProto& graph, Message& result) {
    std::map<std::string_view, std::string_view> earlier;
    for (const std::string_view entry : fields_of(graph.encoded, graph_field::kValueInfo))
      earlier[name_in(entry)] = entry;
    std::unordered_set<std::string_view> outputs;
    for (const onnx::ValueInfoProto& output : graph.outputs) outputs.insert(output.info.name);

    for (const onnx::NodeProto& node : graph.nodes) {
      const auto is_impossible = [&](const std::string& name) { return find(graph, name).is_impossible; };
      const bool fails =
          std::ranges::any_of(node.inputs, is_impossible) || std::ranges::any_of(node.outputs, is_impossible);
      if (!fails) result.add(graph_field::kNode, annotate_node({&graph, &node}));
      for (const std::string& name : node.outputs) {
        if (name.empty()) continue;
        const onnx::Inferred& value = find(graph, name);
        ++summary_.tensors;
        if (!value.only_form()) {
          summary_.unshaped.push_back({name, value.forms.empty() ? value.problem : "its rank depends on a branch"});
        }
        if (fails) earlier.erase(name);
        if (value.forms.empty()) continue;
        if (!outputs.contains(name))
          result.add(graph_field::kValueInfo, onnx::encode(declare(name, value), earlier[name]));
        earlier.erase(name);
      }
    }
    for (const onnx::ValueInfoProto& input : graph.inputs) earlier.erase(input.info.name);
    for (const auto& entry : earlier) result.add(graph_field::kValueInfo, entry.second);
  }

  /// Adds the nodes that stand in for an impossible output of an If's or a Loop's subgraph, and declares it.
  ValueInfo add_placeholder(const onnx::GraphProto& graph, std::size_t index, const onnx::PlacedNode& owner,
                            Message& result) const {
    const onnx::NodeProto& node = *owner.node;
    const bool is_loop = node.op_type == "Loop";
    const ValueInfo& declared = graph.outputs[index].info;
    const bool is_condition = is_loop && index == 0;
    DType dtype = is_condition ? DType::kBool : declared.dtype.value_or(DType::kFloat32);
    std::vector<std::int64_t> shape;
    // The other branch, or a carried value's start, shows what the output would be.
    const std::size_t outer = is_loop ? index - 1 : index;
    if (!is_condition && outer < node.outputs.size() && !find(*owner.graph, node.outputs[outer]).forms.empty()) {
      const Value form = find(*owner.graph, node.outputs[outer]).forms.front();
      dtype = form.dtype();
      for (const Dim& dim : form.shape()) shape.push_back(dim.constant().value_or(1));
    } else if (declared.shape) {
      for (const DeclaredDim& dim : *declared.shape) shape.push_back(dim.extent.value_or(1));
    }

    const Value condition = is_loop ? Value() : find(*owner.graph, node.inputs.at(0)).only_form();
    if (condition && uniform_constant(condition)) {
      result.add(graph_field::kNode, unused_constant(declared.name, dtype, shape.size()));
    } else {
      const std::string& trigger = is_loop ? graph.inputs.at(0).info.name : node.inputs.at(0);
      for (const std::string& added : failing_nodes(declared.name, dtype, shape, trigger))
        result.add(graph_field::kNode, added);
    }
    return {declared.name, dtype, std::vector<DeclaredDim>(shape.size())};
  }

  std::string annotate_node(const onnx::PlacedNode& placed) {
    const onnx::NodeProto& node = *placed.node;
    if (onnx::subgraphs_of(node).empty()) return std::string(node.encoded);
    Message result(node.encoded, {onnx::node_field::kAttribute});
    for (std::size_t i = 0; const std::string_view attribute : fields_of(node.encoded, onnx::node_field::kAttribute)) {
      const auto* subgraph = std::get_if<onnx::Subgraph>(&node.attributes.at(i++).value);
      if (subgraph == nullptr) {
        result.add(onnx::node_field::kAttribute, attribute);
        continue;
      }
      Message edited(attribute, {onnx::attribute_field::kGraph});
      result.add(onnx::node_field::kAttribute,
                 edited.add(onnx::attribute_field::kGraph, annotate(**subgraph, placed)).take());
    }
    return result.take();
  }

  const onnx::Model& model_;
  onnx::Inference inference_;
  ExtentNames names_;
  ShapesSummary summary_;
};

}  // namespace

ShapesSummary write_shapes(const Model& model, const std::filesystem::path& path, const InputShapes& shapes) {
  const onnx::Model& parsed = model.parsed();
  Annotator annotator(parsed, shapes);
  Message result(parsed.storage.model().bytes, {onnx::model_field::kGraph});
  result.add(onnx::model_field::kGraph, annotator.annotate(parsed.graph));
  onnx::save_model(result.take(), parsed, path);
  return annotator.finish();
}

}  // namespace steppe
