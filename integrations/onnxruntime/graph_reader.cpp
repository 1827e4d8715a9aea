#include "graph_reader.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "steppe/device.h"

namespace steppe::ort {
namespace {

std::string domain_named(std::string_view domain) { return std::string(domain == "ai.onnx" ? "" : domain); }

/// Version 1.23 tells a scalar from a tensor of unknown rank in no way. Taking it for the second is always right.
bool has_rank([[maybe_unused]] const OrtTensorTypeAndShapeInfo* info) {
#if ORT_API_VERSION >= 24
  if (ort_release() >= 24) return api().TensorTypeAndShape_HasShape(info);
#endif
  return get(api().GetDimensionsCount, info) > 0;
}

ValueInfo read_value(const OrtValueInfo* value) {
  ValueInfo result{name_of(value)};
  const OrtTypeInfo* type = nullptr;
  if (OrtStatus* untyped = api().GetValueInfoTypeInfo(value, &type)) api().ReleaseStatus(untyped);
  if (type == nullptr) return result;
  if (get(api().GetOnnxTypeFromTypeInfo, type) != ONNX_TYPE_TENSOR) {
    fail(ErrorKind::kUnsupported, "{} is not a tensor", quote(result.name));
  }
  const OrtTensorTypeAndShapeInfo* info = get(api().CastTypeInfoToTensorInfo, type);
  const ONNXTensorElementDataType element_type = get(api().GetTensorElementType, info);
  result.dtype = onnx::dtype_of(element_type);
  if (!result.dtype) {
    fail(ErrorKind::kUnsupported, "the element type {} is not supported", onnx::element_type_name(element_type));
  }
  if (!has_rank(info)) return result;
  const std::vector<std::int64_t> extents = get_all(api().GetDimensionsCount, api().GetDimensions, info);
  const std::vector<const char*> names = get_all(api().GetDimensionsCount, api().GetSymbolicDimensions, info);
  result.shape.emplace();
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    result.shape->push_back(extents[axis] >= 0 ? DeclaredDim{extents[axis]} : DeclaredDim{std::nullopt, names[axis]});
  }
  return result;
}

onnx::TensorProto read_tensor(std::string name, const OrtValue* value, bool copies) {
  const Tensor view = view_of(value);
  return {std::move(name), onnx::element_type_of(view.dtype()), copies ? copy_to(view, Device::cpu()) : view};
}

onnx::TensorProto read_initializer(const OrtValueInfo* value, bool copies) {
  return read_tensor(name_of(value), get(api().ValueInfo_GetInitializerValue, value), copies);
}

template <class Elements>
Elements read_elements(const OrtOpAttr* attribute, OrtOpAttrType type) {
  std::size_t bytes = 0;
  // With no room, the call fails and says how much it needs.
  if (OrtStatus* too_small = api().ReadOpAttr(attribute, type, nullptr, 0, &bytes)) api().ReleaseStatus(too_small);
  Elements elements(bytes / sizeof(typename Elements::value_type), 0);
  if (bytes > 0) check(api().ReadOpAttr(attribute, type, elements.data(), bytes, &bytes));
  return elements;
}

onnx::Strings split_at_nulls(const std::string& text) {
  onnx::Strings pieces;
  for (std::size_t start = 0; start < text.size(); start += pieces.back().size() + 1) {
    pieces.emplace_back(text.c_str() + start);
  }
  return pieces;
}

void add_attribute(const OrtOpAttr* attribute, onnx::NodeProto& node) {
  const OrtOpAttrType type = get(api().OpAttr_GetType, attribute);
  if (type == ORT_OP_ATTR_GRAPH) return;
  onnx::AttributeProto& result = node.attributes.emplace_back(get(api().OpAttr_GetName, attribute));
  switch (type) {
    case ORT_OP_ATTR_INT:
      result.value = read_elements<onnx::Integers>(attribute, type).at(0);
      break;
    case ORT_OP_ATTR_INTS:
      result.value = read_elements<onnx::Integers>(attribute, type);
      break;
    case ORT_OP_ATTR_FLOAT:
      result.value = read_elements<onnx::Floats>(attribute, type).at(0);
      break;
    case ORT_OP_ATTR_FLOATS:
      result.value = read_elements<onnx::Floats>(attribute, type);
      break;
    case ORT_OP_ATTR_STRING:
      result.value = read_elements<std::string>(attribute, type);
      break;
    case ORT_OP_ATTR_STRINGS:
      result.value = split_at_nulls(read_elements<std::string>(attribute, type));
      break;
    case ORT_OP_ATTR_TENSOR: {
      const std::unique_ptr<OrtValue, void (*)(OrtValue*)> tensor(
          get(api().OpAttr_GetTensorAttributeAsOrtValue, attribute), api().ReleaseValue);
      result.value = read_tensor({}, tensor.get(), /*copies=*/true);
      break;
    }
    default:
      fail(ErrorKind::kUnsupported, "the attribute {} is of a kind that is not supported", quote(result.name));
  }
}

onnx::GraphProto read_graph(const OrtGraph* graph, const Nodes& nodes, const Values& inputs, const Values& outputs,
                            bool copies_weights) {
  onnx::GraphProto result{get(api().Graph_GetName, graph)};
  for (const OrtNode* node : nodes) result.nodes.push_back(read_node(node, copies_weights));
  for (const OrtValueInfo* value : inputs) result.inputs.push_back({read_value(value)});
  for (const OrtValueInfo* value : outputs) result.outputs.push_back({read_value(value)});
  return result;
}

onnx::Subgraph read_subgraph(const OrtGraph* graph, bool copies_weights) {
  onnx::GraphProto result =
      read_graph(graph, nodes_of(graph), get_all(api().Graph_GetNumInputs, api().Graph_GetInputs, graph),
                 get_all(api().Graph_GetNumOutputs, api().Graph_GetOutputs, graph), copies_weights);
  for (const OrtValueInfo* value : get_all(api().Graph_GetNumInitializers, api().Graph_GetInitializers, graph)) {
    result.initializers.push_back(read_initializer(value, copies_weights));
  }
  return std::make_shared<const onnx::GraphProto>(std::move(result));
}

std::vector<std::string> names_of(const Values& values) {
  std::vector<std::string> names;
  for (const OrtValueInfo* value : values) names.push_back(value != nullptr ? read_value(value).name : "");
  return names;
}

std::int64_t opset_of(const OrtGraph* graph) {
  const std::size_t count = get(api().Graph_GetNumOperatorSets, graph);
  std::vector<const char*> domains(count);
  std::vector<std::int64_t> versions(count);
  check(api().Graph_GetOperatorSets(graph, domains.data(), versions.data(), count));
  const auto found = std::ranges::find(domains, "", domain_named);
  return found == domains.end() ? 0 : versions[found - domains.begin()];
}

std::string main_graph_name(const OrtGraph* graph) {
  const std::unique_ptr<OrtModelMetadata, void (*)(OrtModelMetadata*)> metadata(
      get(api().Graph_GetModelMetadata, graph), api().ReleaseModelMetadata);
  OrtAllocator* allocator = nullptr;
  check(api().GetAllocatorWithDefaultOptions(&allocator));
  char* text = nullptr;
  check(api().ModelMetadataGetGraphName(metadata.get(), allocator, &text));
  std::string name = text;
  allocator->Free(allocator, text);
  return name;
}

}  // namespace

// ONNX Runtime lists nodes depth first, and numbers them as the file has them. Kernels are launched in the order of
// their nodes, which decides which of them overlap.
Nodes nodes_of(const OrtGraph* graph) {
  Nodes nodes = get_all(api().Graph_GetNumNodes, api().Graph_GetNodes, graph);
  // A node that a rewrite made has a late number, so it takes the place of its first reader.
  std::unordered_map<const OrtNode*, std::size_t> places;
  std::unordered_map<std::string, std::size_t> first_reads;
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    std::size_t place = get(api().Node_GetId, *node);
    for (const OrtValueInfo* value : outputs_of(*node)) {
      const auto read = value != nullptr ? first_reads.find(name_of(value)) : first_reads.end();
      if (read != first_reads.end()) place = std::min(place, read->second);
    }
    for (const OrtValueInfo* value : values_read(*node)) {
      std::size_t& first = first_reads.try_emplace(name_of(value), place).first->second;
      first = std::min(first, place);
    }
    places[*node] = place;
  }
  std::ranges::stable_sort(nodes, {}, [&](const OrtNode* node) { return places.at(node); });
  return nodes;
}

Values inputs_of(const OrtNode* node) { return get_all(api().Node_GetNumInputs, api().Node_GetInputs, node); }
Values outputs_of(const OrtNode* node) { return get_all(api().Node_GetNumOutputs, api().Node_GetOutputs, node); }

Values captures_of(const OrtNode* node) {
  return get_all(api().Node_GetNumImplicitInputs, api().Node_GetImplicitInputs, node);
}

Values values_read(const OrtNode* node) {
  Values values = inputs_of(node);
  std::ranges::copy(captures_of(node), std::back_inserter(values));
  std::erase(values, nullptr);
  return values;
}

bool is_subgraph(const OrtGraph* graph) {
  if (ort_release() > 23) return get(api().Graph_GetParentNode, graph) != nullptr;
  // Version 1.23 offers a subgraph with no parent, so other signs must tell. Only a branch has no inputs, nothing lies
  // outside a main graph, and the model knows its main graph's name.
  if (get(api().Graph_GetNumInputs, graph) == 0) return true;
  const auto is_outer = [](const OrtValueInfo* value) { return get(api().ValueInfo_IsFromOuterScope, value); };
  const auto reads_outer = [&](const OrtNode* node) { return std::ranges::any_of(values_read(node), is_outer); };
  return std::ranges::any_of(nodes_of(graph), reads_outer) || main_graph_name(graph) != get(api().Graph_GetName, graph);
}

std::string name_of(const OrtValueInfo* value) { return get(api().GetValueInfoName, value); }
bool is_constant(const OrtValueInfo* value) { return get(api().ValueInfo_IsConstantInitializer, value); }

std::string name_of(const OrtNode* node) {
  const std::string name = get(api().Node_GetName, node);
  if (!name.empty()) return name;
  return fmt::format("{}_{}", get(api().Node_GetOperatorType, node), get(api().Node_GetId, node));
}

std::string describe(const OrtNode* node) {
  return fmt::format("{} {}", printable(get(api().Node_GetOperatorType, node)), quote(name_of(node)));
}

onnx::NodeProto read_node(const OrtNode* node, bool copies_weights) {
  onnx::NodeProto result{.name = name_of(node),
                         .op_type = get(api().Node_GetOperatorType, node),
                         .domain = domain_named(get(api().Node_GetDomain, node)),
                         .inputs = names_of(inputs_of(node)),
                         .outputs = names_of(outputs_of(node))};
  for (const OrtOpAttr* attribute : get_all(api().Node_GetNumAttributes, api().Node_GetAttributes, node)) {
    add_attribute(attribute, result);
  }
  std::vector<const OrtGraph*> subgraphs(get(api().Node_GetNumSubgraphs, node));
  std::vector<const char*> names(subgraphs.size());
  if (!subgraphs.empty()) check(api().Node_GetSubgraphs(node, subgraphs.data(), subgraphs.size(), names.data()));
  for (std::size_t i = 0; i < subgraphs.size(); ++i) {
    result.attributes.push_back({names[i], {}, read_subgraph(subgraphs[i], copies_weights)});
  }
  return result;
}

Model read_model(const OrtGraph* graph, const Nodes& nodes, const Values& inputs, const Values& outputs,
                 bool copies_weights, bool keeps_defaults) {
  const auto model = std::make_shared<onnx::Model>();
  model->graph = read_graph(graph, nodes, inputs, outputs, copies_weights);
  // ONNX Runtime checks its caller's inputs itself, and a file's `value_info` is often out of date.
  model->input_shapes_are_hints = true;
  std::set<std::string> weights;
  for (const OrtNode* node : nodes) {
    for (const OrtValueInfo* value : values_read(node)) {
      const bool is_default = keeps_defaults && get(api().ValueInfo_IsOptionalGraphInput, value);
      if (!(is_default || is_constant(value)) || !weights.insert(name_of(value)).second) continue;
      model->graph.initializers.push_back(read_initializer(value, copies_weights));
    }
  }
  ModelInfo& info = model->info;
  for (const onnx::ValueInfoProto& input : model->graph.inputs)
    (weights.contains(input.info.name) ? info.optional_inputs : info.inputs).push_back(input.info);
  for (const onnx::ValueInfoProto& output : model->graph.outputs) info.outputs.push_back(output.info);
  info.opset = opset_of(graph);
  info.ir_version = get(api().Graph_GetOnnxIRVersion, graph);
  info.node_count = std::ssize(nodes);
  info.graph_name = model->graph.name;
  return Model(model);
}

}  // namespace steppe::ort
