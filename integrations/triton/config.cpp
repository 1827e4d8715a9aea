#include "config.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"

namespace steppe::triton {
namespace {

Json list_at(const Json& config, const char* path) { return config.value(Json::json_pointer(path), Json::array()); }

const ValueInfo& find_tensor(const std::vector<ValueInfo>& values, const std::string& name, const char* role) {
  const auto found = std::ranges::find(values, name, &ValueInfo::name);
  if (found == values.end()) {
    fail(ErrorKind::kInvalidArgument, "the configuration has the {} {}, but the model's are {}", role, quote(name),
         list_names(values));
  }
  if (!found->dtype || found->container != Container::kNone) {
    fail(ErrorKind::kUnsupported,
         "the {} {} is not declared as a tensor of numbers, which is all that the backend serves", role, quote(name));
  }
  return *found;
}

void require_type(const Json& entry, const ValueInfo& value) {
  const std::string type = entry.at("data_type");
  if (type == config_name_of(*value.dtype)) return;
  fail(ErrorKind::kInvalidArgument, "the configuration gives {} the type {}, but the model needs {}", quote(value.name),
       type, config_name_of(*value.dtype));
}

void require_shape(const Json& entry, const ValueInfo& value, std::int64_t max_batch_size) {
  if (!value.shape) return;
  Shape shape = shape_of_entry(entry);
  if (max_batch_size > 0) shape.insert(shape.begin(), -1);
  const auto fits = [](std::int64_t extent, const DeclaredDim& dim) {
    return extent < 0 || dim.extent.value_or(extent) == extent;
  };
  if (!std::ranges::equal(shape, *value.shape, fits) && !(value.shape->empty() && shape == Shape{1})) {
    fail(ErrorKind::kInvalidArgument,
         "with max_batch_size {}, the configuration gives {} the shape [{}], but the model has {}", max_batch_size,
         quote(value.name), fmt::join(shape, ","), describe(value));
  }
  if (max_batch_size > 1 && value.shape->front().extent) {
    fail(ErrorKind::kInvalidArgument, "max_batch_size is {}, but the first extent of {} is fixed: it is {}",
         max_batch_size, quote(value.name), describe(value));
  }
}

}  // namespace

std::set<std::string> implicit_inputs(const Json& config) {
  std::set<std::string> names;
  for (const Json& control : list_at(config, "/sequence_batching/control_input")) names.insert(control.at("name"));
  for (const Json& state : list_at(config, "/sequence_batching/state")) names.insert(state.at("input_name"));
  for (const Json& entry : list_at(config, "/batch_input")) {
    for (const Json& name : entry.at("target_name")) names.insert(name.get<std::string>());
  }
  return names;
}

std::vector<std::string> state_outputs(const Json& config) {
  std::vector<std::string> names;
  for (const Json& state : list_at(config, "/sequence_batching/state")) names.push_back(state.at("output_name"));
  return names;
}

Shape shape_of_entry(const Json& entry) {
  return entry.contains("reshape") ? entry.at("reshape").at("shape") : entry.at("dims");
}

const ValueInfo& find_input(const ModelInfo& model, const std::string& name) {
  const bool is_optional = std::ranges::count(model.optional_inputs, name, &ValueInfo::name) > 0;
  return find_tensor(is_optional ? model.optional_inputs : model.inputs, name, "input");
}

const ValueInfo& find_output(const ModelInfo& model, const std::string& name) {
  return find_tensor(model.outputs, name, "output");
}

Batching read_batching(const Json& config, const ModelInfo& model) {
  const std::int64_t max_batch_size = config.at("max_batch_size");
  Batching batching{.is_on = max_batch_size > 0, .states = state_outputs(config)};

  std::set<std::string> fed = implicit_inputs(config);
  for (const Json& entry : config.at("input")) {
    const ValueInfo& input = find_input(model, entry.at("name"));
    fed.insert(input.name);
    require_type(entry, input);
    if (batching.is_on && entry.value("allow_ragged_batch", false)) {
      batching.ragged_inputs.insert(input.name);
    } else {
      require_shape(entry, input, max_batch_size);
    }
  }
  for (const std::string& name : fed) {
    const ValueInfo& input = find_input(model, name);
    if (input.shape && input.shape->empty()) batching.scalar_inputs.insert(name);
  }
  for (const ValueInfo& input : model.inputs) {
    if (!fed.contains(input.name))
      fail(ErrorKind::kInvalidArgument, "the configuration lacks the model's input {}", quote(input.name));
  }

  for (const Json& entry : list_at(config, "/batch_input")) {
    for (const Json& name : entry.at("target_name")) {
      const ValueInfo& input = find_input(model, name);
      require_type(entry, input);
      batching.batch_inputs.push_back({name, entry.at("kind"), entry.at("source_input").at(0), *input.dtype});
    }
  }
  for (const Json& entry : list_at(config, "/batch_output")) {
    for (const Json& name : entry.at("target_name"))
      batching.batch_outputs[name].source = entry.at("source_input").at(0);
  }

  for (const Json& entry : config.at("output")) {
    const ValueInfo& output = find_output(model, entry.at("name"));
    require_type(entry, output);
    if (const auto found = batching.batch_outputs.find(output.name); found != batching.batch_outputs.end()) {
      Shape& shape = found->second.shape = shape_of_entry(entry);
      shape.insert(shape.begin(), -1);
    } else {
      require_shape(entry, output, max_batch_size);
    }
  }
  for (const std::string& name : batching.states) find_output(model, name);
  return batching;
}

}  // namespace steppe::triton
