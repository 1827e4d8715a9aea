// A GPU in use, and ownership of the driver's handles on it.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>

#include "cuda/driver/driver.h"

namespace steppe::cuda {

struct Gpu {
  int index = 0;
  CUdevice device = 0;
  /// The primary context, which the CUDA runtime and so PyTorch use too. It is held until the process ends.
  CUcontext context = nullptr;
  int compute_capability = 0;
  int shared_bytes_per_block = 0;
  std::size_t memory_bytes = 0;
  /// Windows' display driver model manages it, as it does every GeForce card there.
  bool is_under_wddm = false;
};

/// Makes the GPU's context if it has none. Fails, saying why, if the GPU is not usable.
const Gpu& open_gpu(int index);

int attribute_of(int gpu_index, CUdevice_attribute attribute);

/// The one `T`, made from `gpu`, that the process has for it. It is never destroyed, so it outlives all its users.
template <class T>
T& per_gpu(const Gpu& gpu) {
  static auto* const mutex = new std::mutex;
  static auto* const made = new std::map<int, T>;
  const std::lock_guard lock(*mutex);
  return made->try_emplace(gpu.index, gpu).first->second;
}

/// While the host program captures a stream, the driver forbids calls such as cuMemFree and cuStreamSynchronize, by
/// default on every thread, and a forbidden call spoils the capture. Steppe's own streams are no part of any capture,
/// so this lifts the ban for the calling thread. It does not make cuCtxSynchronize safe.
class RelaxedCaptureMode {
 public:
  RelaxedCaptureMode() { started_driver().cuThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureMode(const RelaxedCaptureMode&) = delete;
  RelaxedCaptureMode& operator=(const RelaxedCaptureMode&) = delete;
  ~RelaxedCaptureMode() { started_driver().cuThreadExchangeStreamCaptureMode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Surrounds every use of a GPU, on any thread.
///
/// Makes a GPU's context the thread's current one, and puts the caller's back afterwards. It never throws, so that
/// destructors can use it: if it fails, so does the driver call that follows.
class UsingGpu {
 public:
  explicit UsingGpu(const Gpu& gpu);
  UsingGpu(const UsingGpu&) = delete;
  UsingGpu& operator=(const UsingGpu&) = delete;
  ~UsingGpu();

 private:
  RelaxedCaptureMode capture_mode_;
  CUcontext previous_ = nullptr;
  bool switched_ = false;
};

/// A handle that any thread may release at any time, even after the driver has shut down.
template <class Handle>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

template <class Handle, class Release>
Owned<Handle> own(const Gpu& gpu, Handle handle, Release release) {
  return Owned<Handle>(handle, [&gpu, release](Handle released) {
    const UsingGpu scope(gpu);
    release(released);
  });
}

inline CUdeviceptr device_pointer(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace steppe::cuda
