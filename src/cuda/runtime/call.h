#pragma once

#include <optional>

#include "cuda/codegen/routine.h"
#include "cuda/driver/driver.h"

namespace steppe::cuda {

/// One launch of one of a plan's kernels, as a stream or a graph takes it.
struct Call {
  int kernel = 0;
  CUfunction function = nullptr;
  /// It may start before the kernel ahead of it has ended: programmatic dependent launch.
  bool chained = false;
  /// See `Launch::shares_gpu`.
  bool shares_gpu = false;
  /// In a recording, a kernel that chooses is followed by the calls of its two branches, of which there are this many.
  std::optional<std::array<std::size_t, 2>> branches;
  Control control;
  Launch launch;
};

inline CUlaunchAttributeValue cluster_attribute(const Launch& launch) {
  CUlaunchAttributeValue value{};
  value.clusterDim.x = launch.cluster;
  value.clusterDim.y = 1;
  value.clusterDim.z = 1;
  return value;
}

/// Gives it to the driver. The stream's context must be current.
CUresult submit(Call& call, CUstream stream) noexcept;

}  // namespace steppe::cuda
