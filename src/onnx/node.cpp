#include "onnx/node.h"

#include <algorithm>

#include "onnx/model.h"
#include "onnx/registry.h"

namespace steppe::onnx {

OnnxNode::OnnxNode(const NodeProto& proto, int opset, bool regular_shapes, OnnxValues inputs,
                   std::vector<Attribute> attributes, GraphImporter import_subgraph)
    : proto_(proto),
      opset_(opset),
      regular_shapes_(regular_shapes),
      inputs_(std::move(inputs)),
      input_was_read_(inputs_.size()),
      attributes_(std::move(attributes)),
      import_subgraph_(std::move(import_subgraph)) {
  if (opset < 6) ignore("consumed_inputs");  // A hint for working in place.
}

const OnnxValue& OnnxNode::any_input(int index) {
  static const OnnxValue left_out;
  if (index >= input_count()) return left_out;
  input_was_read_[index] = true;
  return inputs_[index];
}

const OnnxValue& OnnxNode::narrow_input(int index) {
  const OnnxValue& value = any_input(index);
  if (value.narrow == nullptr) input(index);
  return value;
}

Value OnnxNode::optional_input(int index) {
  const OnnxValue& value = any_input(index);
  if (value.narrow != nullptr) {
    unsupported("input {} is {}, which this operator cannot take. Dequantise or cast it first.", index,
                describe(value));
  }
  if (!value.is_plain()) invalid("input {} is {}, but must be a tensor.", index, describe(value));
  return value.tensor;
}

Value OnnxNode::input(int index) {
  const Value value = optional_input(index);
  if (!value) invalid("input {} is missing, but is needed.", index);
  return value;
}

Value OnnxNode::input(int index, int least_rank, int most_rank) {
  const Value value = input(index);
  if (value.rank() < least_rank || value.rank() > most_rank) {
    const std::string more = most_rank == kAnyRank ? " or more" : fmt::format(" to {}", most_rank);
    invalid("input {} has rank {}, but needs rank {}{}.", index, value.rank(), least_rank,
            most_rank == least_rank ? "" : more);
  }
  return value;
}

Values OnnxNode::inputs() {
  Values all{input(0)};
  for (int index = 1; index < input_count(); ++index) all.push_back(input(index));
  return all;
}

int OnnxNode::output_count() const { return static_cast<int>(proto_.outputs.size()); }
bool OnnxNode::wants(int output) const { return output < output_count() && !proto_.outputs[output].empty(); }

bool OnnxNode::has(std::string_view name) const {
  return std::any_of(attributes_.begin(), attributes_.end(), [&](const Attribute& a) { return a.name == name; });
}

const AttributeProto* OnnxNode::find(std::string_view name) {
  for (Attribute& attribute : attributes_) {
    if (attribute.name != name) continue;
    attribute.was_read = true;
    return attribute.proto;
  }
  return nullptr;
}

template <class T>
T OnnxNode::get(std::string_view name, std::string_view kind, const std::optional<T>& fallback) {
  const AttributeProto* attribute = find(name);
  if (attribute == nullptr) {
    if (!fallback) invalid("the attribute \"{}\" is missing, but is needed.", name);
    return *fallback;
  }
  const T* value = std::get_if<T>(&attribute->value);
  if (value == nullptr) invalid("the attribute \"{}\" is of the wrong kind: it must be {}.", name, kind);
  return *value;
}

std::int64_t OnnxNode::integer(std::string_view name, std::optional<std::int64_t> fallback) {
  return get(name, "an integer", fallback);
}

double OnnxNode::real(std::string_view name, std::optional<double> fallback) {
  const AttributeProto* attribute = find(name);
  if (attribute != nullptr && std::holds_alternative<std::int64_t>(attribute->value)) {
    return static_cast<double>(integer(name));
  }
  // A default is rounded as if the file held it.
  return get<float>(name, "a float", fallback);
}

std::string OnnxNode::text(std::string_view name) { return get<std::string>(name, "a string"); }

Strings OnnxNode::texts(std::string_view name) { return get<Strings>(name, "a list of strings", Strings()); }

std::string_view OnnxNode::choice(std::string_view name, std::initializer_list<std::string_view> options) {
  if (!has(name)) return *options.begin();
  const std::string value = text(name);
  std::string all;
  for (const std::string_view option : options) {
    if (option == value) return option;
    all += (all.empty() ? "" : ", ") + quote(option);
  }
  unsupported("{} is {}, but must be one of {}.", name, quote(value), all);
}

Integers OnnxNode::integers(std::string_view name, const std::optional<Integers>& fallback) {
  return get(name, "a list of integers", fallback);
}

std::vector<float> OnnxNode::reals(std::string_view name) { return get<Floats>(name, "a list of floats"); }

TensorProto OnnxNode::tensor(std::string_view name) { return get<TensorProto>(name, "a tensor"); }

DType OnnxNode::dtype(std::string_view name, std::optional<DType> fallback) {
  if (fallback && integer(name, 0) == 0) return *fallback;
  const std::int64_t code = integer(name);
  const auto type = dtype_of(code);
  if (!type) unsupported("the element type {} is not supported.", element_type_name(code));
  return *type;
}

int OnnxNode::axis(std::string_view name, int rank, std::optional<std::int64_t> fallback) {
  return resolve_axis(integer(name, fallback), rank);
}

std::optional<int> OnnxNode::subgraph_input_rank(std::string_view name, int index) {
  const auto graph = get<Subgraph>(name, "a graph");
  if (index >= graph->inputs.size()) return std::nullopt;
  const auto& shape = graph->inputs[index].info.shape;
  return shape ? std::optional(static_cast<int>(shape->size())) : std::nullopt;
}

std::optional<DType> OnnxNode::subgraph_output_type(std::string_view name, int index) {
  const auto graph = get<Subgraph>(name, "a graph");
  return index < graph->outputs.size() ? graph->outputs[index].info.dtype : std::nullopt;
}

Values OnnxNode::inline_subgraph(std::string_view name, const Values& inputs) {
  Values outputs;
  for (const OnnxValue& output : inline_any_subgraph(name, {inputs.begin(), inputs.end()})) {
    if (!output.is_plain()) unsupported("{} gives {}, but may give only plain tensors.", name, describe(output));
    outputs.push_back(output.tensor);
  }
  return outputs;
}

OnnxValues OnnxNode::inline_any_subgraph(std::string_view name, const OnnxValues& inputs) {
  const auto graph = get<Subgraph>(name, "a graph");
  if (graph->inputs.size() != inputs.size())
    invalid("{} has {} inputs, but must have {}.", name, graph->inputs.size(), inputs.size());
  return import_subgraph_(*graph, inputs);
}

Values OnnxNode::call(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings) {
  return lower_as(b, op_type, inputs, settings, /*inherits=*/false);
}

Values OnnxNode::delegate(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings) {
  return lower_as(b, op_type, inputs, settings, /*inherits=*/true);
}

Values OnnxNode::lower_as(Builder& b, std::string_view op_type, const Values& inputs, const Settings& settings,
                          bool inherits) {
  const Operator* entry = find_operator("", op_type);
  expect(entry != nullptr, "a lowering calls only operators that exist");
  std::vector<AttributeProto> given(settings.size());
  std::vector<Attribute> attributes;
  for (std::size_t i = 0; i < settings.size(); ++i) {
    std::visit([&](const auto& value) { given[i].value = value; }, settings[i].value);
    attributes.push_back({settings[i].name, &given[i]});
  }
  if (inherits) attributes.insert(attributes.end(), attributes_.begin(), attributes_.end());
  OnnxNode inner(proto_, kNewestOpset, regular_shapes_, {inputs.begin(), inputs.end()}, std::move(attributes), {});
  Values outputs;
  for (const OnnxValue& output : entry->lower(b, inner)) {
    if (!output.is_plain()) unsupported("its result would be {}, which is not supported.", describe(output));
    outputs.push_back(output.tensor);
  }
  if (inherits)
    std::copy(inner.attributes_.begin() + std::ssize(settings), inner.attributes_.end(), attributes_.begin());
  return outputs;
}

void OnnxNode::require_all_read() const {
  for (const Attribute& attribute : attributes_) {
    // ONNX leaves names that start with two underscores to tools, for notes of their own.
    if (!attribute.was_read && !attribute.name.starts_with("__"))
      unsupported("the attribute {} is not supported.", quote(attribute.name));
  }
  for (int index = 0; index < input_count(); ++index) {
    if (inputs_[index] && !input_was_read_[index]) {
      invalid("it has {} inputs, but the operator takes no input {} at this opset.", input_count(), index);
    }
  }
}

int resolve_axis(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) invalid("axis {} is out of range for a tensor of rank {}.", axis, rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Axes resolve_axes(const Integers& axes, int rank) {
  Axes resolved;
  for (const std::int64_t axis : axes) {
    const int place = resolve_axis(axis, rank);
    if (std::find(resolved.begin(), resolved.end(), place) != resolved.end()) invalid("axis {} is named twice.", place);
    resolved.push_back(place);
  }
  return resolved;
}

}  // namespace steppe::onnx
