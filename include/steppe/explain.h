#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "steppe/model.h"
#include "steppe/session.h"

namespace steppe {

struct ExplainOptions {
  /// A chip such as "sm_90", or a device of this machine: "cpu" or "cuda:N". Empty means the first usable GPU, or else
  /// sm_90.
  std::string target;
  Precision precision = Precision::kTf32;
  /// Shapes at which to state the memory. Open dimensions of inputs that are not named here count as 1.
  std::map<std::string, std::vector<std::int64_t>> shapes;
  /// Also compile every kernel with NVRTC, through the kernel cache. Needs no GPU.
  bool compile = false;
  /// As in `SessionOptions`.
  std::vector<std::string> keep_fp32;
};

struct ExplainedNode {
  std::string name;
  std::string op_type;
};

struct ExplainedKernel {
  std::string kind;    ///< "conv", "matmul", "attention", "row" or "element".
  std::string detail;  ///< Which implementation serves it, in a few words.
  std::string output;  ///< Its stored type and shape, such as "float16[N,56,56,64]".
  std::vector<ExplainedNode> nodes;
  /// On a GPU, it computes a product or a convolution by plain multiply-adds.
  bool misses_tensor_cores = false;
};

/// A place where the host waits for a value from the device.
struct ExplainedReadback {
  ExplainedNode node;
  std::string reason;
};

struct Explanation {
  std::string target;
  Precision precision = Precision::kTf32;
  std::vector<ExplainedKernel> kernels;  ///< Those of one run, in launch order.
  std::vector<ExplainedReadback> readbacks;
  /// Values that the plan is specialised to. When there is one, the plan is known only up to it before a run.
  std::vector<ExplainedReadback> guards;
  bool is_one_graph = false;       ///< On a shape that recurs, a run is one CUDA graph.
  std::int64_t setup_kernels = 0;  ///< Run once, at load, to fold constants and pack weights.
  std::int64_t compilations = 0;   ///< Distinct sources that NVRTC compiles for the plan.
  std::int64_t weight_bytes = 0;
  std::optional<std::int64_t> arena_bytes;  ///< At `shapes`.
  std::string arena_problem;  ///< Why `arena_bytes` is missing: it depends on data, or the model cannot take `shapes`.
  std::map<std::string, std::vector<std::int64_t>> shapes;
  /// Softmaxes between two products that run apart, and so store all their scores.
  std::vector<ExplainedReadback> unfused_attention;
  /// `Session::enqueue` waits for the GPU, and cannot be captured: there is a readback, or data decides an output's
  /// shape.
  bool enqueue_waits = false;
  /// Convolutions and products of two quantised operands that do not run in 8 bits.
  std::vector<ExplainedReadback> float_layers;
};

/// The plan that a session would run. Needs no GPU.
STEPPE_API Explanation explain(const Model& model, const ExplainOptions& options = {});

/// The JSON, all in ASCII, that `steppe explain --json` prints and Python's `steppe.explain` returns.
STEPPE_API std::string to_json(const Explanation& explanation);

}  // namespace steppe
