#include "steppe/calibrate.h"

#include <fmt/format.h>

#include "commands.h"
#include "fail.h"
#include "text.h"

namespace steppe::cli {

void calibrate_command(const Arguments& arguments) {
  constexpr std::size_t kMostListed = 10;
  CalibrateOptions options{.device = parse_device(arguments.device), .cache_dir = arguments.cache_dir};
  if (!arguments.only_precision.empty()) options.precision = parse_precision(arguments.only_precision);
  options.seconds = arguments.calibration_seconds.value_or(options.seconds);
  const CalibrationReport report = calibrate(options);

  const SystemInfo& system = system_info();
  print_table({{"Steppe", version()},
               {"Driver", fmt::format("CUDA {}, with NVRTC {}", system.driver_version, system.nvrtc_version)},
               {"Card", describe_gpu(report.gpu)}});
  std::vector<Row> rows{{"Operands", "Problems", "Trials", "Best TFLOP/s", "Lost to tiles before", "After"}};
  for (const CalibratedType& type : report.types) {
    rows.push_back({type.name, std::to_string(type.problems), std::to_string(type.trials),
                    fmt::format("{:.1f}", type.best_teraflops), fmt::format("{:.1f}%", 100 * type.loss_before),
                    fmt::format("{:.1f}%", 100 * type.loss_after)});
  }
  fmt::print("\n");
  print_table(rows);
  fmt::print("\n");
  const std::vector<std::string>& wrong = report.wrong_answers;
  for (std::size_t i = 0; i < std::min(wrong.size(), kMostListed); ++i) fmt::print("Wrong: {}\n", wrong[i]);
  if (!wrong.empty()) {
    fail(ErrorKind::kRunFailed, "{} did not give the CPU's answer, so nothing is stored. Please send us this report.",
         counted(std::ssize(wrong), "trial"));
  }
  fmt::print("Every answer equals the CPU's. Later sessions use {}\n", printable(report.file.string()));
}

}  // namespace steppe::cli
