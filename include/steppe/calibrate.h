// Fitting the choice of tiles to the card at hand.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "steppe/device.h"
#include "steppe/session.h"

namespace steppe {

struct CalibrateOptions {
  /// With none, the first usable GPU.
  std::optional<Device> device;
  /// As in `SessionOptions`, and that of the sessions that are to use the result.
  std::filesystem::path cache_dir;
  /// With none, every type that the card multiplies in.
  std::optional<Precision> precision;
  /// It starts no further round of problems after this time, not counting compilation. There is at least one round.
  double seconds = 60;
};

/// The figures for one type of operands.
struct CalibratedType {
  std::string name;
  int problems = 0;
  /// Each is a tile with a number of splits of K, on one problem.
  int trials = 0;
  double best_teraflops = 0;
  /// By how much the chosen tile is slower than the best, on average: 0.05 for 5%. For the second, each problem is
  /// left out of the fit in turn.
  double loss_before = 0;
  double loss_after = 0;
};

struct CalibrationReport {
  GpuInfo gpu;
  std::vector<CalibratedType> types;
  /// The trials whose answer was not the CPU's. If there are any, nothing is stored.
  std::vector<std::string> wrong_answers;
  /// Empty if nothing was stored.
  std::filesystem::path file;
};

/// Times products and convolutions with each tile of the mma.sync and FMA kernels, checks every answer against the CPU,
/// refits the cost model, and stores it in the kernel cache's folder for the sessions that are made afterwards.
STEPPE_API CalibrationReport calibrate(const CalibrateOptions& options = {});

}  // namespace steppe
