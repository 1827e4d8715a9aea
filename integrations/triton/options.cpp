#include "options.h"

#include <map>
#include <set>

#include "../text_options.h"
#include "base/fail.h"

namespace steppe::triton {
namespace {

/// Returns whether the key is one of the ONNX Runtime backend's that has a meaning here.
bool set_onnxruntime_option(Options& options, const std::string& key, const std::string& value) {
  if (key == "intra_op_thread_count") {
    options.session.threads = whole_number<int>(key, value);
  } else if (key == "memory.enable_memory_arena_shrinkage") {
    options.releases_memory = !value.empty();
  } else if (key == "use_tf32") {
    if (whole_number<int>(key, value) == 0 && options.session.precision == Precision::kTf32)
      options.session.precision = Precision::kFp32;
  } else if (key == "precision_mode" && value == "FP16") {
    options.session.precision = Precision::kAuto;
  } else {
    return false;
  }
  return true;
}

void set_options(Options& options, const std::string& model, const std::map<std::string, std::string>& parameters) {
  std::set<std::string> used;
  for (const auto& [key, value] : parameters) {
    if (set_onnxruntime_option(options, key, value)) used.insert(key);
  }
  // Steppe's own come second, so they win. Other keys are no error, since clients may read them as notes on the model.
  for (const auto& [key, value] : parameters) {
    if (set_session_option(options.session, key, value) || used.contains(key)) continue;
    const std::string hint =
        did_you_mean(key, {"device", "precision", "keep_fp32", "cache_dir", "gpu_mem_limit", "threads"});
    log(api::LogLevel::kWarning,
        fmt::format("Steppe ignores the parameter {} of {}{}", quote(key), quote(model), hint));
  }
}

}  // namespace

Options read_options(const Json& backend_config, const Json& model_config) {
  Options options;
  // Triton adds settings of its own to these.
  const Json command_line = backend_config.value("cmdline", Json::object());
  for (const auto& [key, value] : command_line.items()) {
    if (key == "default-max-batch-size") options.default_max_batch_size = whole_number<int>(key, value);
    set_session_option(options.session, key, value);
  }

  std::map<std::string, std::string> parameters;
  for (const Json& accelerator : model_config.value(
           "/optimization/execution_accelerators/gpu_execution_accelerator"_json_pointer, Json::array())) {
    for (const auto& [key, value] : accelerator.at("parameters").items()) parameters[key] = value;
  }
  for (const auto& [key, value] : model_config.at("parameters").items()) parameters[key] = value.at("string_value");
  set_options(options, model_config.at("name"), parameters);
  return options;
}

}  // namespace steppe::triton
