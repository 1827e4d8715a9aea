#pragma once

#include <optional>
#include <string>
#include <vector>

#include "steppe/explain.h"
#include "steppe/session.h"

namespace steppe {

struct CheckOptions {
  /// For the GPU's side. With no device, the first usable GPU.
  SessionOptions session;
  /// The greatest `Difference::error` that counts as agreement. By default 0.001 in fp32, 0.01 in tf32, 0.02 in fp16,
  /// 0.16 in bf16.
  std::optional<double> tolerance;
};

/// How far a tensor from the GPU is from the CPU's.
struct Difference {
  std::string name;
  /// For floats, the largest difference over the CPU's largest magnitude; otherwise the share of elements that differ.
  /// Infinite if the shapes differ, or the infinities and NaNs.
  double error = 0;
  std::string detail;  ///< The worst element, or the two shapes. Empty when there is no difference.
};

struct CheckResult {
  Device device;
  Precision precision = Precision::kTf32;
  double tolerance = 0;
  /// The GPU's run succeeded, and every output is within the tolerance. The members after `outputs` are then empty.
  bool agrees = false;
  std::vector<Difference> outputs;
  std::string failure;  ///< Why the GPU's run failed, if it did.
  /// The first node whose result is beyond the tolerance, or that failed. It is missing if the difference goes away
  /// when the nodes' results are stored.
  std::optional<ExplainedNode> node;
  std::optional<Difference> at_node;
  /// Nodes that were seen to mend it when added to `SessionOptions::keep_fp32`. Empty if none were found.
  std::vector<std::string> keep_fp32;
  bool mends_outputs = false;  ///< With those, the outputs agree too.
};

/// Runs the model on a GPU and on the CPU, and if their outputs differ, finds the first node where they part.
/// The inputs are in host memory.
STEPPE_API CheckResult check(const Model& model, const std::vector<NamedTensor>& inputs,
                             const CheckOptions& options = {});

}  // namespace steppe
