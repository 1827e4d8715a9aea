#include <optional>

#include "commands.h"
#include "fail.h"
#include "steppe/device.h"
#include "steppe/support.h"
#include "text.h"

namespace steppe::cli {
namespace {

void print_system() {
  const SystemInfo& system = system_info();
  std::vector<Row> rows{{"Steppe", version()},
                        {"Driver", system.driver_version.empty() ? "not found" : "CUDA " + system.driver_version},
                        {"NVRTC", describe_nvrtc()}};
  for (const GpuInfo& gpu : system.gpus) {
    rows.push_back({name_of(Device::cuda(gpu.index)),
                    describe_gpu(gpu) + (gpu.problem.empty() ? "" : "; not usable: " + gpu.problem)});
    if (gpu.problem.empty() && !has_tf32(gpu)) rows.push_back({"", kNoTf32Advice});
  }
  const std::optional<int> gpu = first_usable_gpu();
  rows.push_back({"Runs on", gpu ? name_of(Device::cuda(*gpu)) : "cpu, because no GPU is usable: " + system.problem});
  print_table(rows);
}

void print_values(const char* title, const std::vector<ValueInfo>& values) {
  if (values.empty()) return;
  std::vector<Row> rows;
  rows.reserve(values.size());
  for (const ValueInfo& value : values) rows.push_back({printable(value.name), describe(value)});
  fmt::print("\n{}\n", title);
  print_table(rows, "  ");
}

std::string verdict_on(const Support& support) {
  if (!support.obstacles.empty()) return "no, for the reasons at the end";
  if (support.unchecked.empty()) return "yes";
  return "probably: Steppe has all its operators, but the first call checks the rest, because " + support.unchecked;
}

void print_model(const std::string& path, const ModelInfo& info, const Support& support) {
  std::vector<Row> rows{{"Model", printable(path)},
                        {"Runs", verdict_on(support)},
                        {"Opset", fmt::format("{} (IR version {})", info.opset, info.ir_version)},
                        {"Nodes", std::to_string(info.node_count)}};
  if (!info.producer.empty()) rows.push_back({"Producer", printable(info.producer)});
  fmt::print("\n");
  print_table(rows);
  print_values("Inputs", info.inputs);
  print_values("Inputs with a default", info.optional_inputs);
  print_values("Outputs", info.outputs);
  if (!support.obstacles.empty()) fmt::print("\nWhat stands in the way\n{}\n", support.obstacles);
}

}  // namespace

void info_command(const Arguments& arguments) {
  const std::optional<Model> model = arguments.model.empty() ? std::nullopt : std::optional(arguments.open_model());
  print_system();
  if (model) print_model(arguments.model, model->info(), check_support(*model));
}

}  // namespace steppe::cli
