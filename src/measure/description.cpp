#include "measure/description.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/system.h"
#include "onnx/model.h"
#include "steppe/device.h"

namespace steppe {

Profile blank_profile(const Model& model, const Session& session, const SessionOptions& options) {
  Profile result;
  result.model = model.parsed().storage.path().value_or("").string();
  for (const ValueInfo& input : model.info().inputs) result.inputs.push_back(input.name);
  std::map<std::string, std::string>& entries = result.environment;
  entries = {{"version", version()},
             {"device", name_of(session.device())},
             {"precision", std::string(name_of(session.precision()))},
             {"cpu", processor_name()},
             {"system", system_name()}};
  if (session.device().is_cuda()) {
    const GpuInfo& gpu = system_info().gpus.at(session.device().index);
    entries["gpu"] = gpu.name;
    if (!has_tf32(gpu)) entries["tf32"] = "absent";
    entries["driver"] = system_info().driver_version;
    entries["nvrtc"] = system_info().nvrtc_version;
  } else {
    entries["threads"] = std::to_string(options.threads > 0 ? options.threads : core_count());
  }
  if (!options.keep_fp32.empty()) entries["keep_fp32"] = fmt::format("{}", fmt::join(options.keep_fp32, ","));
  return result;
}

std::string describe_input_shapes(const ModelInfo& info, const std::vector<NamedTensor>& inputs) {
  std::vector<std::string> texts;
  for (const auto* declared : {&info.inputs, &info.optional_inputs}) {
    for (const ValueInfo& value : *declared) {
      const auto input = std::ranges::find(inputs, value.name, &NamedTensor::name);
      if (input == inputs.end()) continue;
      const std::vector<std::int64_t>& shape = input->tensor.shape();
      texts.push_back(shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x")));
    }
  }
  return fmt::format("{}", fmt::join(texts, " "));
}

}  // namespace steppe
