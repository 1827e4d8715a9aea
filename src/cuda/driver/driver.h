// The CUDA driver, opened at run time so that Steppe loads on machines that have none.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <string>

// Every driver function that Steppe calls. cuda.h renames some to the version that it declares, as cuMemAlloc to
// cuMemAlloc_v2: that name is then both the member's and the symbol's.
#define STEPPE_DRIVER_FUNCTIONS(X)      \
  X(cuInit)                             \
  X(cuDriverGetVersion)                 \
  X(cuGetErrorString)                   \
  X(cuDeviceGetCount)                   \
  X(cuDeviceGet)                        \
  X(cuDeviceGetName)                    \
  X(cuDeviceGetAttribute)               \
  X(cuDeviceTotalMem)                   \
  X(cuDevicePrimaryCtxRetain)           \
  X(cuCtxGetCurrent)                    \
  X(cuCtxSetCurrent)                    \
  X(cuCtxGetFlags)                      \
  X(cuThreadExchangeStreamCaptureMode)  \
  X(cuCtxSynchronize)                   \
  X(cuMemAlloc)                         \
  X(cuMemFree)                          \
  X(cuMemHostAlloc)                     \
  X(cuMemFreeHost)                      \
  X(cuPointerGetAttributes)             \
  X(cuMemGetAllocationGranularity)      \
  X(cuMemAddressReserve)                \
  X(cuMemAddressFree)                   \
  X(cuMemCreate)                        \
  X(cuMemRelease)                       \
  X(cuMemMap)                           \
  X(cuMemUnmap)                         \
  X(cuMemSetAccess)                     \
  X(cuMemcpyAsync)                      \
  X(cuMemsetD8Async)                    \
  X(cuStreamCreate)                     \
  X(cuStreamDestroy)                    \
  X(cuStreamQuery)                      \
  X(cuStreamSynchronize)                \
  X(cuStreamGetId)                      \
  X(cuStreamGetCtx)                     \
  X(cuStreamIsCapturing)                \
  X(cuUserObjectCreate)                 \
  X(cuUserObjectRelease)                \
  X(cuGraphRetainUserObject)            \
  X(cuEventCreate)                      \
  X(cuEventDestroy)                     \
  X(cuEventRecord)                      \
  X(cuEventQuery)                       \
  X(cuEventSynchronize)                 \
  X(cuModuleLoadData)                   \
  X(cuModuleUnload)                     \
  X(cuModuleGetFunction)                \
  X(cuFuncGetAttribute)                 \
  X(cuFuncSetAttribute)                 \
  X(cuOccupancyMaxPotentialClusterSize) \
  X(cuLaunchKernelEx)                   \
  X(cuGraphCreate)                      \
  X(cuGraphDestroy)                     \
  X(cuGraphAddKernelNode)               \
  X(cuGraphKernelNodeSetAttribute)      \
  X(cuGraphInstantiateWithFlags)        \
  X(cuGraphUpload)                      \
  X(cuGraphLaunch)                      \
  X(cuGraphExecKernelNodeSetParams)     \
  X(cuGraphExecDestroy)                 \
  X(cuTensorMapEncodeTiled)             \
  X(cuTensorMapEncodeIm2col)

namespace steppe::cuda {

struct Driver {
#define STEPPE_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  STEPPE_DRIVER_FUNCTIONS(STEPPE_MEMBER)                       // NOLINT(readability-identifier-naming)
  /// Null before CUDA 12.3, whose graphs have no programmatic edges and no conditional nodes.
  STEPPE_MEMBER(cuGraphAddDependencies_v2)       // NOLINT(readability-identifier-naming)
  STEPPE_MEMBER(cuGraphAddNode_v2)               // NOLINT(readability-identifier-naming)
  STEPPE_MEMBER(cuGraphConditionalHandleCreate)  // NOLINT(readability-identifier-naming)
#undef STEPPE_MEMBER
  // The forms that every driver from 12.0 has. The headers of CUDA 13 declare only later ones.
  /// cuStreamGetCaptureInfo_v2.
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                               const CUgraphNode** dependencies, std::size_t* count) = nullptr;
  /// cuStreamUpdateCaptureDependencies.
  CUresult (*update_capture_dependencies)(CUstream, CUgraphNode*, std::size_t count, unsigned flags) = nullptr;
};

/// Opens libcuda.so.1 or nvcuda.dll, or the library that $STEPPE_CUDA_DRIVER names, and initialises it. Fails with the
/// reason when there is no usable driver.
const Driver& driver();
/// For cleaning up, where driver() has succeeded before and nothing may throw.
const Driver& started_driver() noexcept;

/// The CUDA version that the driver serves: 12040 for 12.4. It does not start the driver.
int driver_version();
/// "12.4" for 12040.
std::string version_text(int version);

/// Fails unless `result` is success. `what` completes "the GPU failed to", as "allocate memory" does.
void check(CUresult result, const char* what);

}  // namespace steppe::cuda
