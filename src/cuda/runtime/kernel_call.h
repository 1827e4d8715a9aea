#pragma once

#include <optional>

#include "cuda/codegen/routine.h"
#include "cuda/driver/driver.h"

namespace steppe::cuda {

/// One launch of one of a plan's kernels, as a stream or a graph takes it.
struct KernelCall {
  int kernel = 0;
  CUfunction function = nullptr;
  /// It may start before the previous kernel has ended.
  bool programmatic_dependent_launch = false;
  /// See `Launch::shares_gpu`.
  bool shares_gpu = false;
  /// Set for the kernel that sets a conditional node's handle: the number of calls in each branch. They follow it.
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

/// For `Launch::prefers_l1`. The share of shared memory still holds the kibibyte that the driver reserves for each
/// block.
inline CUlaunchAttributeValue large_l1_attribute() {
  constexpr unsigned kPercentShared = 10;
  CUlaunchAttributeValue value{};
  value.sharedMemCarveout = kPercentShared;
  return value;
}

/// Calls cuLaunchKernelEx. The stream's context must be current.
CUresult submit(KernelCall& call, CUstream stream) noexcept;

}  // namespace steppe::cuda
