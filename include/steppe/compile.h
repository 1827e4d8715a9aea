// Filling a kernel cache ahead of time, on a machine that needs no GPU.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

#include "steppe/explain.h"
#include "steppe/session.h"

namespace steppe {

struct CompileOptions {
  /// Chips such as "sm_89". Empty means that of the first usable GPU.
  std::vector<std::string> targets;
  // These three are as in `SessionOptions`, and must be those of the sessions that will use the cache.
  Precision precision = Precision::kTf32;
  std::filesystem::path cache_dir;
  std::vector<std::string> keep_fp32;
};

struct CompileSummary {
  std::vector<std::string> targets;
  std::filesystem::path cache_dir;
  std::int64_t kernels_compiled = 0;
  std::int64_t kernels_from_cache = 0;  ///< Those that the folder had already.
  /// Values of a call that the model's plan depends on. If there are any, only calls that agree on them with one of
  /// the examples are sure to compile nothing.
  std::vector<ExplainedReadback> guards;
  /// The version and the file of each NVRTC that served a target.
  std::vector<std::string> compilers;
};

/// Puts into the cache every kernel that a session of `model` needs, on any card with one of the chips and under any
/// driver. Most models need no `examples`. Each is the inputs of a call, in host memory, whose plan is compiled too.
STEPPE_API CompileSummary compile_kernels(const Model& model, const CompileOptions& options,
                                          const std::vector<std::vector<NamedTensor>>& examples = {});

}  // namespace steppe
