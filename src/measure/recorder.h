#pragma once

#include <functional>
#include <map>
#include <string>
#include <unordered_map>

#include "cuda/peaks.h"
#include "measure/work.h"
#include "plan/run_log.h"
#include "steppe/profile.h"

namespace steppe {

/// Makes `call`, which runs a session once, write to `log`. Returns when it ended.
std::int64_t call_with_log(RunLog& log, const std::function<void()>& call);

/// Turns the logs of runs into a profile's kernels, launches and spans.
class Recorder {
 public:
  Recorder(Profile& profile, Device device)
      : profile_(profile), peaks_(device.is_cuda() ? cuda::peaks_of(device.index) : cuda::Peaks{}) {}

  /// The run went from the log's first mark to `end`.
  void add_run(RunLog& log, std::int64_t end, std::string shapes);
  /// The plans so far may be gone, and others may take their addresses.
  void forget_plans() { kernels_.clear(); }

 private:
  int kernel_index(const RunLog& log, int kernel);
  int label(const std::string& text);
  double limit_us(const Plan& plan, const Kernel& kernel, const Work& work) const;

  Profile& profile_;
  cuda::Peaks peaks_;
  std::int64_t origin_ = 0;
  std::map<std::pair<const Plan*, int>, int> kernels_;
  /// The same indices by the kernels' descriptions, which outlast `forget_plans`.
  std::map<std::vector<std::string>, int> described_;
  std::unordered_map<std::string, int> labels_;
};

}  // namespace steppe
