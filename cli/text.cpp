#include "text.h"

#include <fmt/format.h>

#include "fail.h"
#include "steppe/device.h"

namespace steppe::cli {

void print_table(const std::vector<Row>& rows, const char* indent) { fmt::print("{}", format_table(rows, indent)); }

std::string format_bytes(std::int64_t bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  double amount = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB"}) {
    if (amount < 1024) return fmt::format("{:.1f} {}", amount, unit);
    amount /= 1024;
  }
  return fmt::format("{:.1f} GiB", amount);
}

std::string format_shapes(const std::map<std::string, std::vector<std::int64_t>>& shapes) {
  std::string text;
  for (const auto& [name, shape] : shapes) {
    text += fmt::format("{}{}={}{}", text.empty() ? "" : " ", printable(name), fmt::join(shape, "x"),
                        shape.empty() ? "scalar" : "");
  }
  return shapes.empty() ? "none" : text;
}

std::string describe_device(const Session& session) {
  std::string text = name_of(session.device());
  if (session.device().is_cuda()) {
    text += fmt::format(" ({})", printable(system_info().gpus.at(session.device().index).name));
  }
  return fmt::format("{} in {}, because {}", text, name_of(session.precision()), session.device_reason());
}

std::string describe_gpu(const GpuInfo& gpu) {
  return fmt::format("{}, sm_{}, {}, {}", printable(gpu.name), gpu.compute_capability,
                     counted(gpu.multiprocessors, "multiprocessor"),
                     format_bytes(static_cast<std::int64_t>(gpu.memory_bytes)));
}

std::string describe_node(const ExplainedNode& node) {
  return fmt::format("{} {}", printable(node.op_type), quote(node.name));
}

std::string describe_nvrtc() {
  const SystemInfo& system = system_info();
  if (system.nvrtc_version.empty()) return "not found";
  return fmt::format("{} ({})", system.nvrtc_version, printable(system.nvrtc_path));
}

}  // namespace steppe::cli
