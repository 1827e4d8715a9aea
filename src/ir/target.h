#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "steppe/session.h"

namespace steppe {

/// All that passes and the planner know of where a graph will run.
struct Target {
  /// 90 for sm_90; 0 for the CPU.
  int compute_capability = 0;
  Precision precision = Precision::kFp32;
  int multiprocessors = 0;
  int shared_bytes_per_block = 0;
  /// The most blocks in a cluster, where the chip has clusters. Part of a GPU, as MPS lends it, may allow fewer.
  int max_cluster_blocks = 8;
  /// The largest parameter of a kernel that the driver takes.
  int max_parameter_bytes = 32764;
  /// Whether matrix kernels may use wgmma and TMA.
  bool has_hopper_kernels = false;
  /// Whether a CUDA graph can choose between two branches.
  bool has_conditional_nodes = false;
  /// Index arithmetic is 64 bits wide. GPU plans use 32 until a tensor needs more.
  bool wide_indices = true;
  /// See `SessionOptions::keep_fp32`.
  std::vector<std::string> keep_fp32;
  /// What that and `keep_coordinates_exact` make of each of `Graph::sources`. Empty when no node is kept.
  std::vector<Precision> source_precisions;

  bool is_gpu() const { return compute_capability != 0; }

  /// The most exact precision that any of these ONNX nodes needs.
  Precision precision_of(const std::vector<int>& sources) const {
    Precision needed = precision;
    for (const int source : sources) {
      if (source >= source_precisions.size() || source_precisions[source] == precision) continue;
      if (needed != Precision::kFp32) needed = source_precisions[source];
    }
    return needed;
  }

  /// The target for work that comes from these ONNX nodes.
  Target at(const std::vector<int>& sources) const {
    Target own = *this;
    own.precision = precision_of(sources);
    return own;
  }
};

}  // namespace steppe
