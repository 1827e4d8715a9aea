#include "cuda/runtime/kernel_call.h"

#include <array>

namespace steppe::cuda {

CUresult submit(KernelCall& call, CUstream stream) noexcept {
  Launch& launch = call.launch;
  std::array<CUlaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (call.programmatic_dependent_launch) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[count++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster > 1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[count++].value = cluster_attribute(launch);
  }
  if (launch.prefers_l1) {
    attributes[count].id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attributes[count++].value = large_l1_attribute();
  }
  const CUlaunchConfig config{launch.grid[0],  launch.grid[1],      launch.grid[2], launch.block[0],   launch.block[1],
                              launch.block[2], launch.shared_bytes, stream,         attributes.data(), count};
  void* argument = launch.parameter.data();
  return started_driver().cuLaunchKernelEx(&config, call.function, &argument, nullptr);
}

}  // namespace steppe::cuda
