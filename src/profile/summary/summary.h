// The figures that reports and diffs start from: which runs count, and what each kernel cost in each of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "steppe/profile.h"

namespace steppe::profiling {

/// Microseconds, one for each of `Summary::runs`.
using Samples = std::vector<double>;

/// Interpolates between the sorted values; 0 if there are none.
double quantile(std::vector<double> values, double fraction);
inline double median(const std::vector<double>& values) { return quantile(values, 0.5); }

struct KernelCost {
  Samples samples;
  Samples gaps;   ///< The GPU's idle time between the kernel before and this one. An overhead counts it too.
  double us = 0;  ///< This and the rest are those of a typical run.
  double calls = 0;
  double flops = 0;
  double bytes = 0;
  double limit_us = 0;
  double busy_us = 0;  ///< From start to end, even while the wall clock was charged to another kernel.
  int shapes = -1;
  /// Not empty if this node of ONNX Runtime seems only to have waited for the GPU: the work queued since the previous
  /// wait, the heaviest first.
  std::vector<int> waited_for;
};

/// Wall time that belongs to no kernel.
struct Overhead {
  std::optional<SpanKind> kind;  ///< Nothing for time that no span covers.
  std::string label;
  Samples samples;
  double us = 0;
};

/// A run that was slow because its shapes differed from those of the run before.
struct Stall {
  int run = 0;
  double extra_us = 0;
  bool seen_before = false;
};

struct Summary {
  explicit Summary(const Profile& profile, const std::optional<std::string>& wanted_shapes = {});

  double total_us(const std::vector<int>& some_kernels) const;
  /// The stalls' cost, shared among all the runs after the warm-up.
  double stall_us_per_run() const;

  const Profile* profile;
  std::vector<int> runs;  ///< Those that count: no warm-up, no stall, and one set of shapes if enough runs share it.
  /// The middle third of `runs` by wall time. Their mean is the typical run: unlike medians, its parts add up.
  std::vector<int> typical_runs;
  Samples walls;
  double wall_us = 0;
  std::optional<double> unprofiled_us;  ///< Unknown with several shapes, whose calls the profile does not tell apart.
  std::vector<KernelCost> kernels;      ///< One for each of the profile's.
  std::vector<int> order;               ///< The kernels that ran, as they first did.
  std::vector<Overhead> overheads;
  std::optional<std::string> gap_label;  ///< Of the overhead that holds the kernels' gaps.
  std::vector<Stall> stalls;
  std::vector<std::string> notes;
};

/// What the wall clock was charged to in each kernel during one run.
std::vector<double> kernel_times(const Profile& profile, const ProfileRun& run);

/// Fails if there is no run, if an index points nowhere or if time runs backwards.
void require_sound(const Profile& profile, const std::string& subject = "the profile");

}  // namespace steppe::profiling
