#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/accelerator.h"

namespace steppe {

/// All that passes and the planner know of where a graph will run.
struct Target {
  /// Null for the CPU.
  std::shared_ptr<const Accelerator> accelerator;
  Precision precision = Precision::kFp32;
  /// An If whose condition a kernel computes can be decided without the host.
  bool branches_on_device = false;
  /// Index arithmetic is 64 bits wide. GPU plans use 32 until a tensor needs more.
  bool wide_indices = true;
  /// The CPU's convolutions of bytes add pairs of terms in 16 bits, so a weight must lie between -64 and 64.
  bool byte_convs_saturate = false;
  /// The same of its matrix products.
  bool byte_matmuls_saturate = false;
  /// Passes may add checks that are marked `is_assumption`.
  bool may_assume = false;
  /// See `SessionOptions::keep_fp32`.
  std::vector<std::string> keep_fp32;
  /// `Precision::kAuto` was asked for. `precision` is never that.
  bool widens_on_overflow = false;
  /// The names of nodes that run as in tf32, since they have overflowed float16.
  std::vector<std::string> overflowed;
  /// What those lists and `keep_coordinates_exact` make of each of `Graph::sources`. Empty when no node is kept.
  std::vector<Precision> source_precisions;

  bool is_gpu() const { return accelerator != nullptr; }
  Precision asked_precision() const { return widens_on_overflow ? Precision::kAuto : precision; }

  /// The most exact precision that any of these ONNX nodes needs.
  Precision precision_of(const std::vector<int>& sources) const {
    Precision needed = precision;
    for (const int source : sources) {
      if (source >= source_precisions.size() || source_precisions[source] == precision) continue;
      if (needed != Precision::kFp32) needed = source_precisions[source];
    }
    return needed;
  }
};

}  // namespace steppe
