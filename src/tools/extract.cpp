#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <set>

#include "base/dtype.h"
#include "base/fail.h"
#include "onnx/node_order.h"
#include "onnx/node_selection.h"
#include "onnx/schema.h"
#include "onnx/writer.h"
#include "steppe/model_tools.h"
#include "tools/example_values.h"

namespace steppe {
namespace {

using onnx::Message;
using onnx::MessageKind;
using onnx::NodeProto;
using NameSet = std::set<std::string_view>;

/// Resize's region of interest, on four axes.
constexpr std::int64_t kMostFloatSettings = 8;
constexpr std::int64_t kMostIntegerSettings = 64;
/// Since this version, an initializer need not be an input too.
constexpr std::int64_t kLeastIrVersion = 4;

/// Whether the operator's constant inputs are learned, however small they are.
bool takes_weights(std::string_view op_type) {
  constexpr std::array kOperators{"Conv", "ConvTranspose", "Gemm",      "MatMul",    "Einsum",      "PRelu",   "LSTM",
                                  "GRU",  "RNN",           "FusedConv", "FusedGemm", "FusedMatMul", "NhwcConv"};
  return op_type.ends_with("Normalization") || std::ranges::find(kOperators, op_type) != kOperators.end();
}

/// Replaces learned constants, and leaves the small ones that decide what a node does: shapes, axes, scales, bounds.
class Scrubber {
 public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed): one command should always give one file.
  Scrubber(const onnx::Model& model, ExtractSummary& summary) : storage_(model.storage), summary_(summary) {}

  void note_weights_of(const NodeProto& node) {
    if (takes_weights(node.op_type)) weights_.insert(node.inputs.begin(), node.inputs.end());
  }

  bool is_setting(std::string_view name, DType dtype, std::int64_t size) const {
    const bool may_index = dtype == DType::kInt32 || dtype == DType::kInt64;
    return (name.empty() || !weights_.contains(name)) &&
           size <= (may_index ? kMostIntegerSettings : kMostFloatSettings);
  }

  /// Matrices keep the scale of what passes through them. Vectors are positive, as variances and divisors must be.
  /// Wide integers are zeros, which are valid indices.
  Tensor random_tensor(DType dtype, const std::vector<std::int64_t>& shape) {
    ++summary_.weights_replaced;
    Tensor tensor(dtype, shape);
    const bool is_vector = std::ranges::count_if(shape, [](std::int64_t extent) { return extent > 1; }) <= 1;
    const double reach = is_vector || tensor.size() == 0
                             ? 0
                             : std::sqrt(3.0 * static_cast<double>(shape[0]) / static_cast<double>(tensor.size()));
    std::uniform_real_distribution<double> floats(is_vector ? 0.5 : -reach, is_vector ? 1.5 : reach);
    std::uniform_int_distribution<Bits> integers(0, dtype == DType::kBool ? 1 : size_of(dtype) == 1 ? 127 : 0);
    for (std::int64_t i = 0; i < tensor.size(); ++i) {
      write_element(tensor.data(), dtype, i, is_float(dtype) ? to_bits(floats(random_), dtype) : integers(random_));
    }
    return tensor;
  }

  /// A node or function without the weights inside it, and without documentation, where exporters put stack traces.
  std::string scrub(MessageKind outermost, std::string_view encoded) {
    return transform(outermost, encoded, [&](MessageKind kind, const std::string& message) {
      switch (kind) {
        case MessageKind::kTensor:
          return scrub_tensor(message);
        case MessageKind::kNode:
          return Message(message, {onnx::node_field::kDocString, onnx::node_field::kMetadata}).take();
        case MessageKind::kAttribute:
          return Message(message, {onnx::attribute_field::kDocString}).take();
        case MessageKind::kGraph:
          return Message(message,
                         {onnx::graph_field::kDocString, onnx::graph_field::kMetadata, onnx::graph_field::kValueInfo})
              .take();
        case MessageKind::kFunction:
          return Message(message, {onnx::function_field::kDocString, onnx::function_field::kMetadata}).take();
        default:
          fail(ErrorKind::kUnsupported, "the nodes hold a sparse tensor, which cannot be given random values");
      }
    });
  }

 private:
  std::string scrub_tensor(std::string_view encoded) {
    const onnx::TensorProto proto = onnx::read_tensor(encoded, storage_);
    if (!proto.tensor) {
      fail(ErrorKind::kUnsupported, "the nodes hold a tensor of {}, which cannot be given random values",
           onnx::element_type_name(proto.element_type));
    }
    const Tensor& tensor = *proto.tensor;
    if (!is_setting(proto.name, tensor.dtype(), tensor.size())) {
      return onnx::encode(proto.name, random_tensor(tensor.dtype(), tensor.shape()));
    }
    ++summary_.constants_kept;
    return onnx::encode(proto.name, tensor);
  }

  onnx::Storage storage_;
  ExtractSummary& summary_;
  NameSet weights_;
  std::minstd_rand random_;
};

class Extractor {
 public:
  Extractor(const onnx::Model& model, const std::vector<std::string>& patterns, const InputShapes& shapes)
      : model_(model),
        inference_(onnx::infer(model, shapes)),
        examples_(example_values(inference_)),
        scrubber_(model, summary_) {
    choose(onnx::select_nodes(model, patterns));
  }

  ExtractSummary write(const std::filesystem::path& path) {
    Message graph;
    graph.add(onnx::graph_field::kName, "extract");
    NameSet written;
    NameSet read;
    for (const NodeProto* node : nodes_) survey(*node);
    for (const NodeProto* node : nodes_) {
      for (const std::string_view name : onnx::names_read(*node)) {
        if (!name.empty() && read.insert(name).second && !written.contains(name)) add_source(name, graph);
      }
      written.insert(node->outputs.begin(), node->outputs.end());
      Message named(scrubber_.scrub(MessageKind::kNode, node->encoded), {onnx::node_field::kName});
      graph.add(onnx::graph_field::kNode, named.add(onnx::node_field::kName, node->name).take());
    }
    Message outside = header();
    const std::string without_outputs = graph.take();
    graph = Message(without_outputs, {});
    add_outputs(Message(outside).add(onnx::model_field::kGraph, without_outputs).take(), read, graph);
    onnx::save_model(outside.add(onnx::model_field::kGraph, graph.take()).take(), model_, path);
    return std::move(summary_);
  }

 private:
  /// Constant nodes are left out: whatever reads one gets an initializer in its place.
  void choose(const std::vector<onnx::PlacedNode>& named) {
    std::set<const NodeProto*> chosen;
    for (const auto& [graph, node] : named) {
      if (node->op_type == "Constant") continue;
      if (graph_ != nullptr && graph != graph_) {
        fail(ErrorKind::kInvalidArgument,
             "the nodes {} and {} are in different graphs. Name nodes of one graph, or the If or Loop that holds them.",
             quote((*chosen.begin())->name), quote(node->name));
      }
      graph_ = graph;
      chosen.insert(node);
    }
    if (chosen.empty()) fail(ErrorKind::kInvalidArgument, "name at least one node to extract, other than a Constant");
    nodes_ = onnx::nodes_in_order(*graph_, /*with_unused=*/true);
    std::erase_if(nodes_, [&](const NodeProto* node) { return !chosen.contains(node); });
    summary_.nodes = std::ssize(nodes_);
  }

  void survey(const NodeProto& outer) {
    onnx::for_each_within(outer, [&](const NodeProto& node) {
      scrubber_.note_weights_of(node);
      const onnx::FunctionProto* function = model_.function_of(node);
      if (function == nullptr || std::ranges::find(functions_, function) != functions_.end()) return;
      functions_.push_back(function);
      for (const NodeProto& inner : function->body.nodes) survey(inner);
    });
  }

  Message header() {
    Message result;
    result.add(onnx::model_field::kIrVersion, std::max(model_.info.ir_version, kLeastIrVersion));
    result.add(onnx::model_field::kProducerName, "steppe extract");
    const auto opsets = onnx::fields_of(model_.storage.model().bytes, onnx::model_field::kOpsetImport);
    for (const std::string_view opset : opsets) result.add(onnx::model_field::kOpsetImport, opset);
    if (opsets.empty())
      result.add(onnx::model_field::kOpsetImport, Message().add(onnx::kSecond, model_.opset()).take());
    for (const onnx::FunctionProto* function : functions_) {
      result.add(onnx::model_field::kFunction, scrubber_.scrub(MessageKind::kFunction, function->encoded));
    }
    return result;
  }

  Value form_of(std::string_view name) const {
    const auto values = inference_.values.find(graph_);
    if (values == inference_.values.end()) fail(ErrorKind::kInvalidArgument, "no run of the model reaches these nodes");
    const onnx::Inferred& value = values->second.at(name);
    if (value.forms.empty()) {
      fail(ErrorKind::kInvalidArgument, "the nodes read {}, whose shape is not known: {}", quote(name), value.problem);
    }
    return value.forms.front();
  }

  /// Declares what the nodes read from the rest of the model.
  void add_source(std::string_view name, Message& graph) {
    const Value value = form_of(name);
    const std::vector<std::int64_t> shape = examples_.of(value.shape());
    const std::int64_t size = examples_.of(value.size());
    if (!value->elements.empty() && scrubber_.is_setting(name, value.dtype(), size)) {
      Tensor tensor(value.dtype(), shape);
      for (std::int64_t i = 0; i < size; ++i) {
        write_element(tensor.data(), value.dtype(), i, examples_.of(value->elements[i % value->elements.size()]));
      }
      ++summary_.constants_kept;
      graph.add(onnx::graph_field::kInitializer, onnx::encode(std::string(name), tensor));
    } else if (value->is_constant) {
      graph.add(onnx::graph_field::kInitializer,
                onnx::encode(std::string(name), scrubber_.random_tensor(value.dtype(), shape)));
    } else {
      std::vector<DeclaredDim> dims;
      dims.reserve(shape.size());
      for (const std::int64_t extent : shape) dims.push_back({extent, {}});
      summary_.inputs.push_back({std::string(name), value.dtype(), std::move(dims)});
      graph.add(onnx::graph_field::kInput, onnx::encode(summary_.inputs.back()));
    }
  }

  /// The outputs are what none of the nodes reads. Their shapes come from the new model, which shows that it loads.
  void add_outputs(std::string draft, const NameSet& read, Message& graph) {
    const Model parsed = Model::from_bytes(std::move(draft));
    const onnx::Inference inference = onnx::infer(parsed.parsed());
    for (const NodeProto* node : nodes_) {
      for (const std::string& name : node->outputs) {
        if (name.empty() || read.contains(name)) continue;
        const onnx::Inferred& value = inference.values.at(&parsed.parsed().graph).at(name);
        if (value.forms.empty()) {
          fail(ErrorKind::kUnsupported, "these nodes cannot stand alone; add those that lead to them. {}",
               value.problem);
        }
        std::vector<DeclaredDim> dims;
        for (const Dim& dim : value.forms.front().shape()) dims.push_back({dim.constant(), {}});
        summary_.outputs.push_back({name, value.forms.front().dtype(), std::move(dims)});
        graph.add(onnx::graph_field::kOutput, onnx::encode(summary_.outputs.back()));
      }
    }
  }

  const onnx::Model& model_;
  ExtractSummary summary_;
  onnx::Inference inference_;
  Evaluator examples_;
  Scrubber scrubber_;
  const onnx::GraphProto* graph_ = nullptr;
  std::vector<const NodeProto*> nodes_;
  std::vector<const onnx::FunctionProto*> functions_;
};

}  // namespace

ExtractSummary extract(const Model& model, const std::vector<std::string>& nodes, const std::filesystem::path& path,
                       const InputShapes& shapes) {
  return Extractor(model.parsed(), nodes, shapes).write(path);
}

}  // namespace steppe
