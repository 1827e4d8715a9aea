#include "completion.h"

#include <algorithm>

#include "base/fail.h"
#include "config.h"

namespace steppe::triton {
namespace {

/// An entry of `input` or `output`, and the model's tensor that it stands for.
struct Entry {
  Json* json;
  const ValueInfo* value;
};

void add_missing_entries(Json& config, const ModelInfo& model) {
  std::set<std::string> fed = implicit_inputs(config);
  for (const Json& entry : config["input"]) fed.insert(entry.at("name"));
  for (const ValueInfo& input : model.inputs) {
    if (!fed.contains(input.name)) config["input"].push_back({{"name", input.name}, {"dims", Json::array()}});
  }
  if (!config["output"].empty()) return;
  const std::vector<std::string> states = state_outputs(config);
  for (const ValueInfo& output : model.outputs) {
    if (std::ranges::count(states, output.name) == 0)
      config["output"].push_back({{"name", output.name}, {"dims", Json::array()}});
  }
}

bool has_scheduler(const Json& config) {
  return config.contains("dynamic_batching") || config.contains("sequence_batching");
}

bool has_batch_axis(const Json& config, const std::vector<Entry>& entries) {
  bool is_asked_for = has_scheduler(config);
  std::set<std::string> names;
  for (const auto& [json, value] : entries) {
    if (!value->shape || value->shape->empty() || value->shape->front().extent) return false;
    names.insert(value->shape->front().name);
    if (json->at("dims").empty()) continue;
    if (shape_of_entry(*json).size() == value->shape->size()) return false;
    is_asked_for = true;
  }
  // A first axis under another name may count boxes or words. Splitting it would give a request another's rows.
  return is_asked_for || (names.size() == 1 && !names.contains(""));
}

void complete_entry(Json& entry, const ValueInfo& value, bool is_batched) {
  if (entry.value("data_type", "TYPE_INVALID") == "TYPE_INVALID") entry["data_type"] = config_name_of(*value.dtype);
  if (!entry.at("dims").empty()) return;
  if (!value.shape)
    fail(ErrorKind::kInvalidArgument, "the model declares no shape for {}, so the configuration must give its dims",
         quote(value.name));
  for (std::size_t axis = is_batched ? 1 : 0; axis < value.shape->size(); ++axis)
    entry["dims"].push_back((*value.shape)[axis].extent.value_or(-1));
  if (!entry["dims"].empty()) return;
  // Triton needs at least one extent.
  entry["dims"].push_back(1);
  if (is_batched) entry["reshape"]["shape"] = Json::array();
}

}  // namespace

void complete_config(Json& config, const ModelInfo& model, std::int64_t default_max_batch_size) {
  // As with the ONNX Runtime backend, a configuration that lists both has chosen its scheduler.
  const bool lists_tensors = !config["input"].empty() && !config["output"].empty();
  add_missing_entries(config, model);
  std::vector<Entry> entries;
  for (Json& entry : config["input"]) entries.push_back({&entry, &find_input(model, entry.at("name"))});
  for (Json& entry : config["output"]) entries.push_back({&entry, &find_output(model, entry.at("name"))});

  Json& max_batch_size = config["max_batch_size"];
  if (max_batch_size == 0 && has_batch_axis(config, entries)) max_batch_size = default_max_batch_size;
  if (max_batch_size > 1 && !lists_tensors && !has_scheduler(config)) config["dynamic_batching"] = Json::object();
  for (const auto& [json, value] : entries) complete_entry(*json, *value, max_batch_size > 0);
}

}  // namespace steppe::triton
