// Every environment variable that Steppe heeds. Those that are not marked otherwise are read when a session is made.
#pragma once

#include <cstdint>
#include <string>

namespace steppe {

struct Switch {
  const char* name;

  /// The value, or "" when it is not set.
  std::string text() const;
  /// It is set to anything but "" or "0".
  bool is_on() const;
  /// The value as a whole number, or `fallback` when it is not set.
  std::int64_t number(std::int64_t fallback) const;
};

namespace switches {

/// The folder of compiled kernels, unless the session's options name one.
constexpr Switch kCacheDir{"STEPPE_CACHE_DIR"};
/// The most mebibytes in the default folder of compiled kernels, or 0 for no limit. A named folder has none.
constexpr Switch kCacheLimit{"STEPPE_CACHE_LIMIT_MB"};
/// The milliseconds that a batch of kernels should take to compile, at most. With 0, each kernel is compiled alone.
constexpr Switch kCompileBatch{"STEPPE_COMPILE_BATCH_MS"};
/// The library to open in place of libcuda.so.1 or nvcuda.dll. Read once in a process.
constexpr Switch kCudaDriver{"STEPPE_CUDA_DRIVER"};
/// The NVRTC library to open, with no search. Read once in a process.
constexpr Switch kNvrtc{"STEPPE_NVRTC"};
/// More options for NVRTC, separated by spaces, such as "-lineinfo".
constexpr Switch kNvrtcFlags{"STEPPE_NVRTC_FLAGS"};

/// Passes, separated by commas, after which to print the graph. "import" stands for the graph before them all.
constexpr Switch kPrintAfter{"STEPPE_PRINT_AFTER"};
/// Passes to leave out, separated by commas.
constexpr Switch kSkipPasses{"STEPPE_SKIP_PASSES"};
/// Makes kernels with a choice of tiles take this one, counting round those that fit. For tests and for tuning.
constexpr Switch kTile{"STEPPE_TILE"};

/// A file that gets the times of a GPU's kernels, for the last of each series of runs with equal shapes.
constexpr Switch kTrace{"STEPPE_TRACE"};
/// Waits after each launch, and names the kernel that faulted.
constexpr Switch kSync{"STEPPE_SYNC"};
/// Fills GPU memory with NaN bits before kernels use it, so that reading what was never written shows.
constexpr Switch kPoison{"STEPPE_POISON"};
/// Makes the CPU back end abort if an index wraps on its way to a division or a comparison. For tests.
constexpr Switch kTrapWraps{"STEPPE_TRAP_WRAPS"};
/// Launches kernels one by one even when a shape recurs.
constexpr Switch kNoGraphs{"STEPPE_NO_GRAPHS"};
/// Leaves every launch to the thread that runs the session.
constexpr Switch kNoLaunchThread{"STEPPE_NO_LAUNCH_THREAD"};
/// Starts each kernel only when the one before has ended: no programmatic dependent launch.
constexpr Switch kNoChaining{"STEPPE_NO_CHAINING"};
/// With 1 every run leaves room for others on its GPU, and with 0 none does. Unless set, those that overlap do.
constexpr Switch kSharedGpu{"STEPPE_SHARED_GPU"};
/// Gives Hopper the matrix kernels of other chips.
constexpr Switch kNoHopperKernels{"STEPPE_NO_HOPPER_KERNELS"};
/// Dequantises 4-bit and 8-bit weights at load, so that they take the kernels and the memory of floats.
constexpr Switch kWidenWeights{"STEPPE_WIDEN_WEIGHTS"};
/// Leaves few rows of floats, and few queries, to the kernels that serve many.
constexpr Switch kNoDecodingKernels{"STEPPE_NO_DECODING_KERNELS"};
/// Gives the mma.sync kernel's cost model the rates of another chip, such as 89, to try what a calibration repairs.
constexpr Switch kRatesOf{"STEPPE_RATES_OF"};
/// Reads each If's condition back, as with a driver before CUDA 12.8.
constexpr Switch kNoConditionalNodes{"STEPPE_NO_CONDITIONAL_NODES"};
/// Keeps each kernel's parameter within 4,096 bytes, as with a driver for CUDA 12.0.
constexpr Switch kSmallParameters{"STEPPE_SMALL_PARAMETERS"};
/// Gives GPU kernels 64-bit indices whatever the size of their tensors.
constexpr Switch kWideIndices{"STEPPE_WIDE_INDICES"};
/// The percentage of L1 that every kernel prefers as shared memory, or -1 to let the driver choose.
constexpr Switch kCarveout{"STEPPE_CARVEOUT"};

}  // namespace switches
}  // namespace steppe
