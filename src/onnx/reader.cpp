#include "onnx/reader.h"

#include <cstring>
#include <unordered_set>
#include <utility>

#include "base/fail.h"
#include "onnx/foreign_formats.h"
#include "onnx/narrow_type.h"
#include "onnx/schema.h"
#include "onnx/wire.h"
#include "steppe/interrupt.h"

namespace steppe::onnx {
namespace {

/// Subgraphs are read by recursion, so their depth must not be the file's to choose. Real models nest a few deep.
constexpr int kMaxGraphDepth = 64;

/// The last occurrence of a field that holds bytes, as protobuf has it.
std::optional<std::string_view> find_bytes(std::string_view message, std::uint32_t tag) {
  std::optional<std::string_view> found;
  for (Fields fields(message); fields.next();) {
    if (fields.tag() == tag) {
      found = fields.bytes();
    } else {
      fields.skip();
    }
  }
  return found;
}

std::string find_string(std::string_view message, std::uint32_t tag) {
  return std::string(find_bytes(message, tag).value_or(""));
}

std::optional<std::int64_t> find_integer(std::string_view message, std::uint32_t tag) {
  std::optional<std::int64_t> found;
  for (Fields fields(message); fields.next();) {
    if (fields.tag() == tag) {
      found = fields.integer();
    } else {
      fields.skip();
    }
  }
  return found;
}

std::string_view canonical_domain(std::string_view domain) { return domain == "ai.onnx" ? "" : domain; }

void read_opset_import(std::string_view bytes, std::int64_t& default_opset) {
  if (canonical_domain(find_string(bytes, kFirst)).empty()) default_opset = find_integer(bytes, kSecond).value_or(0);
}

std::vector<DeclaredDim> read_shape(std::string_view bytes) {
  std::vector<DeclaredDim> shape;
  for (Fields fields(bytes); fields.next();) {
    if (fields.tag() != kFirst) {
      fields.skip();
      continue;
    }
    const std::string_view dimension = fields.bytes();
    const std::optional<std::int64_t> extent = find_integer(dimension, kFirst);
    // Some exporters write -1 for an extent that varies.
    shape.push_back({extent && *extent >= 0 ? extent : std::nullopt, find_string(dimension, kSecond)});
    if (shape.size() > kMaxRank) fail(ErrorKind::kInvalidModel, "a declared shape has more than {} axes", kMaxRank);
  }
  return shape;
}

ValueInfoProto read_value_info(std::string_view bytes) {
  ValueInfoProto value;
  value.info.name = find_string(bytes, kFirst);
  std::string_view type = find_bytes(bytes, kSecond).value_or("");
  Container& container = value.info.container;
  if (const std::optional<std::string_view> optional = find_bytes(type, type_field::kOptional)) {
    container = Container::kOptional;
    type = find_bytes(*optional, kFirst).value_or("");
  }
  if (const std::optional<std::string_view> sequence = find_bytes(type, type_field::kSequence)) {
    container = container == Container::kNone ? Container::kSequence : Container::kOptionalSequence;
    type = find_bytes(*sequence, kFirst).value_or("");
  }
  if (const std::optional<std::string_view> tensor = find_bytes(type, type_field::kTensor)) {
    const std::int64_t element_type = find_integer(*tensor, kFirst).value_or(0);
    value.info.dtype = dtype_of(element_type);
    if (narrow_type_of(element_type) != nullptr && container == Container::kNone) {
      value.info.dtype = DType::kUint8;
      value.info.narrow_type = element_type;
    }
    if (!value.info.dtype && element_type != 0) value.other_type = "a tensor of " + element_type_name(element_type);
    if (const auto shape = find_bytes(*tensor, kSecond)) value.info.shape = read_shape(*shape);
  }
  if (find_bytes(type, type_field::kMap)) value.other_type = "a map";
  if (find_bytes(type, type_field::kSparseTensor)) value.other_type = "a sparse tensor";
  if (container != Container::kNone && !value.info.dtype) {
    value.other_type = fmt::format("{} that holds {}", container == Container::kSequence ? "a sequence" : "an optional",
                                   value.other_type.empty() ? "no declared kind of tensor" : value.other_type);
  }
  return value;
}

/// A proto3 writer leaves out a value that is zero or empty; the attribute's type then says which it was.
void set_empty_value(AttributeProto& attribute, std::int64_t type) {
  if (type == attribute_type::kFloat) attribute.value = 0.0F;
  if (type == attribute_type::kInteger) attribute.value = std::int64_t{0};
  if (type == attribute_type::kString) attribute.value = std::string();
  if (type == attribute_type::kFloats) attribute.value = Floats();
  if (type == attribute_type::kIntegers) attribute.value = Integers();
  if (type == attribute_type::kStrings) attribute.value = Strings();
}

void append_floats(std::string_view bytes, Floats& floats) {
  if (bytes.empty()) return;
  const std::size_t old_size = floats.size();
  floats.resize(old_size + bytes.size() / sizeof(float));
  std::memcpy(&floats[old_size], bytes.data(), bytes.size());
}

GraphProto read_graph(std::string_view bytes, Storage& storage, int depth);

AttributeProto read_attribute(std::string_view bytes, Storage& storage, int depth) {
  AttributeProto attribute;
  std::int64_t type = 0;
  Integers integers;
  Floats floats;
  Strings strings;
  for (Fields fields(bytes); fields.next();) {
    switch (fields.tag()) {
      case attribute_field::kName:
        attribute.name = fields.bytes();
        break;
      case attribute_field::kReference:
        attribute.reference = fields.bytes();
        break;
      case attribute_field::kType:
        type = fields.integer();
        break;
      case attribute_field::kFloat:
        attribute.value = fields.real();
        break;
      case attribute_field::kInteger:
        attribute.value = fields.integer();
        break;
      case attribute_field::kString:
        attribute.value = std::string(fields.bytes());
        break;
      case attribute_field::kTensor:
        attribute.value = read_tensor(fields.bytes(), storage);
        break;
      case attribute_field::kSparseTensor:
        attribute.value = read_sparse_tensor(fields.bytes(), storage);
        break;
      case attribute_field::kGraph:
        attribute.value = std::make_shared<const GraphProto>(read_graph(fields.bytes(), storage, depth + 1));
        break;
      case attribute_field::kFloats:
        append_floats(fields.fixed_width(sizeof(float)), floats);
        break;
      case attribute_field::kIntegers:
        fields.append_integers(integers);
        break;
      case attribute_field::kStrings:
        strings.emplace_back(fields.bytes());
        break;
      default:
        fields.skip();
    }
  }
  if (!integers.empty()) attribute.value = std::move(integers);
  if (!floats.empty()) attribute.value = std::move(floats);
  if (!strings.empty()) attribute.value = std::move(strings);
  if (std::holds_alternative<std::monostate>(attribute.value)) set_empty_value(attribute, type);
  return attribute;
}

void append_node(std::string_view bytes, GraphProto& graph, Storage& storage, int depth) {
  NodeProto node{.encoded = bytes};
  InterruptCheck::poll();
  for (Fields fields(bytes); fields.next();) {
    switch (fields.tag()) {
      case node_field::kInput:
        node.inputs.emplace_back(fields.bytes());
        break;
      case node_field::kOutput:
        node.outputs.emplace_back(fields.bytes());
        break;
      case node_field::kName:
        node.name = fields.bytes();
        break;
      case node_field::kOpType:
        node.op_type = fields.bytes();
        break;
      case node_field::kDomain:
        node.domain = canonical_domain(fields.bytes());
        break;
      case node_field::kOverload:
        node.overload = fields.bytes();
        break;
      case node_field::kAttribute:
        node.attributes.push_back(read_attribute(fields.bytes(), storage, depth));
        break;
      default:
        fields.skip();
    }
  }
  if (node.op_type.empty()) fail(ErrorKind::kInvalidModel, "node {} of a graph names no operator", graph.nodes.size());
  if (node.name.empty()) node.name = fmt::format("{}_{}", node.op_type, graph.nodes.size());
  graph.nodes.push_back(std::move(node));
}

GraphProto read_graph(std::string_view bytes, Storage& storage, int depth) {
  if (depth > kMaxGraphDepth) fail(ErrorKind::kInvalidModel, "its subgraphs nest more than {} deep", kMaxGraphDepth);
  GraphProto graph{.encoded = bytes};
  for (Fields fields(bytes); fields.next();) {
    switch (fields.tag()) {
      case graph_field::kNode:
        append_node(fields.bytes(), graph, storage, depth);
        break;
      case graph_field::kName:
        graph.name = fields.bytes();
        break;
      case graph_field::kInitializer:
        graph.initializers.push_back(read_tensor(fields.bytes(), storage));
        break;
      case graph_field::kSparseInitializer:
        graph.initializers.push_back(read_sparse_tensor(fields.bytes(), storage));
        break;
      case graph_field::kInput:
        graph.inputs.push_back(read_value_info(fields.bytes()));
        break;
      case graph_field::kOutput:
        graph.outputs.push_back(read_value_info(fields.bytes()));
        break;
      default:
        fields.skip();
    }
  }
  return graph;
}

void read_function(std::string_view bytes, Model& model) {
  FunctionProto function{.encoded = bytes};
  GraphProto& body = function.body;
  for (Fields fields(bytes); fields.next();) {
    switch (fields.tag()) {
      case function_field::kName:
        body.name = fields.bytes();
        break;
      case function_field::kInput:
        body.inputs.emplace_back().info.name = fields.bytes();
        break;
      case function_field::kOutput:
        body.outputs.emplace_back().info.name = fields.bytes();
        break;
      case function_field::kNode:
        append_node(fields.bytes(), body, model.storage, 0);
        break;
      case function_field::kOpsetImport:
        read_opset_import(fields.bytes(), function.opset);
        break;
      case function_field::kDefault:
        function.defaults.push_back(read_attribute(fields.bytes(), model.storage, 0));
        break;
      default:
        fields.skip();
    }
  }
  const std::string domain(canonical_domain(find_string(bytes, function_field::kDomain)));
  const std::string name = body.name;
  model.functions[{domain, name, find_string(bytes, function_field::kOverload)}] = std::move(function);
}

/// Describes each container as the two tensors that it travels as.
void add_shapes_of_containers(std::vector<ValueInfo>& values) {
  std::unordered_set<std::string> names;
  for (const ValueInfo& value : values) names.insert(value.name);
  for (std::size_t i = 0, declared = values.size(); i < declared; ++i) {
    if (values[i].container == Container::kNone) continue;
    values[i].shape.emplace(1);
    const std::string name = shapes_name(values[i].name);
    if (names.contains(name)) fail(ErrorKind::kUnsupported, "the name {} is reserved", quote(name));
    values.push_back({name, DType::kInt64, std::vector<DeclaredDim>(2), 0, Container::kShapes});
  }
}

void describe_graph(const GraphProto& graph, ModelInfo& info) {
  std::unordered_set<std::string_view> defaults;
  for (const TensorProto& initializer : graph.initializers) defaults.insert(initializer.name);
  std::unordered_set<std::string_view> seen;
  for (const ValueInfoProto& input : graph.inputs) {
    const std::string& name = input.info.name;
    if (!seen.insert(name).second) fail(ErrorKind::kInvalidModel, "it has two inputs named {}", quote(name));
    if (defaults.contains(name) && input.info.container != Container::kNone) {
      fail(ErrorKind::kUnsupported, "input {} is a sequence or an optional, and cannot have a default", quote(name));
    }
    (defaults.contains(name) ? info.optional_inputs : info.inputs).push_back(input.info);
  }
  for (const ValueInfoProto& output : graph.outputs) info.outputs.push_back(output.info);
  add_shapes_of_containers(info.inputs);
  add_shapes_of_containers(info.outputs);
  info.graph_name = graph.name;
  info.graph_description = find_string(graph.encoded, graph_field::kDocString);
  info.node_count = std::ssize(graph.nodes);
}

/// Returns whether the bytes held a graph.
bool read_model_fields(Model& model) {
  ModelInfo& info = model.info;
  bool has_graph = false;
  for (Fields fields(model.storage.model().bytes); fields.next();) {
    switch (fields.tag()) {
      case model_field::kIrVersion:
        info.ir_version = fields.integer();
        break;
      case model_field::kProducerName:
        info.producer = fields.bytes();
        break;
      case model_field::kDomain:
        info.domain = fields.bytes();
        break;
      case model_field::kModelVersion:
        info.model_version = fields.integer();
        break;
      case model_field::kDocString:
        info.description = fields.bytes();
        break;
      case model_field::kGraph:
        model.graph = read_graph(fields.bytes(), model.storage, 0);
        has_graph = true;
        break;
      case model_field::kOpsetImport:
        read_opset_import(fields.bytes(), info.opset);
        break;
      case model_field::kMetadata: {
        const std::string_view entry = fields.bytes();
        info.metadata[find_string(entry, kFirst)] = find_string(entry, kSecond);
        break;
      }
      case model_field::kFunction:
        read_function(fields.bytes(), model);
        break;
      default:
        fields.skip();
    }
  }
  describe_graph(model.graph, info);
  return has_graph;
}

/// Whether the file's own fields run past its end. If they do not, a message inside one is damaged instead.
bool is_cut_off(std::string_view bytes) {
  try {
    for (Fields fields(bytes); fields.next();) fields.skip();
  } catch (const protozero::end_of_buffer_exception&) {
    return true;
  } catch (const protozero::exception&) {
    return false;
  }
  return false;
}

[[noreturn]] void fail_unreadable(std::string_view bytes, std::string_view subject, std::string_view symptom) {
  constexpr char kIrVersionKey = model_field::kIrVersion << 3;
  if (bytes.front() == kIrVersionKey && is_cut_off(bytes)) {
    fail(ErrorKind::kInvalidModel,
         "{} is cut off: it starts like an ONNX model, but ends after {} bytes, mid-field. "
         "Download or export it again.",
         subject, bytes.size());
  }
  if (const std::string_view format = identify_foreign_format(bytes); !format.empty()) {
    fail(ErrorKind::kInvalidModel, "{} is not an ONNX model: it is {}", subject, format);
  }
  fail(ErrorKind::kInvalidModel, "{} is not an ONNX model, or is damaged: {}", subject, symptom);
}

}  // namespace

std::shared_ptr<const Model> read_model(Storage storage, std::string_view subject) {
  const auto model = std::make_shared<Model>();
  model->storage = std::move(storage);
  const std::string_view bytes = model->storage.model().bytes;
  if (bytes.empty()) fail(ErrorKind::kInvalidModel, "{} is empty, but an ONNX model was needed", subject);
  bool has_graph = false;
  try {
    has_graph = read_model_fields(*model);
  } catch (const protozero::exception&) {
    fail_unreadable(bytes, subject, "its bytes do not parse as a ModelProto");
  } catch (const Error& error) {
    fail(error.kind(), "cannot load {}: {}", subject, error.what());
  }
  if (!has_graph) fail_unreadable(bytes, subject, "it holds no graph");
  return model;
}

}  // namespace steppe::onnx
