#include "copier.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <set>

#include "base/fail.h"

namespace steppe::triton {
namespace {

/// A function of the driver that Steppe itself opens, so that the backend loads on a machine that has none.
void* driver_symbol(const char* name) {
  static void* const library = [] {
    const char* chosen = std::getenv("STEPPE_CUDA_DRIVER");
    return dlopen(chosen != nullptr && *chosen != '\0' ? chosen : "libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  }();
  void* symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) fail(ErrorKind::kDevice, "found no CUDA driver with {}", name);
  return symbol;
}

}  // namespace

#define STEPPE_DRIVER_FUNCTION(name) reinterpret_cast<decltype(&(name))>(driver_symbol(#name))

struct Driver {
  decltype(&cuGetErrorString) error_string = STEPPE_DRIVER_FUNCTION(cuGetErrorString);
  decltype(&cuDeviceGet) get_device = STEPPE_DRIVER_FUNCTION(cuDeviceGet);
  decltype(&cuDevicePrimaryCtxRetain) retain_context = STEPPE_DRIVER_FUNCTION(cuDevicePrimaryCtxRetain);
  decltype(&cuCtxSetCurrent) set_context = STEPPE_DRIVER_FUNCTION(cuCtxSetCurrent);
  decltype(&cuStreamCreate) create_stream = STEPPE_DRIVER_FUNCTION(cuStreamCreate);
  decltype(&cuStreamDestroy_v2) destroy_stream = STEPPE_DRIVER_FUNCTION(cuStreamDestroy_v2);
  decltype(&cuStreamSynchronize) synchronize = STEPPE_DRIVER_FUNCTION(cuStreamSynchronize);
  decltype(&cuMemcpyAsync) copy = STEPPE_DRIVER_FUNCTION(cuMemcpyAsync);
};

#undef STEPPE_DRIVER_FUNCTION

/// Whoever allocated the GPU's buffers has started the driver.
class Copier::Stream {
 public:
  explicit Stream(int gpu) {
    CUdevice device = 0;
    require(driver_.get_device(&device, gpu));
    require(driver_.retain_context(&context_, device));
    require(driver_.set_context(context_));
    require(driver_.create_stream(&stream_, CU_STREAM_NON_BLOCKING));
  }
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream() {
    driver_.set_context(context_);
    driver_.destroy_stream(stream_);
  }

  void queue(const Copy& copy) const {
    require(driver_.set_context(context_));
    require(driver_.copy(reinterpret_cast<CUdeviceptr>(copy.to.data), reinterpret_cast<CUdeviceptr>(copy.from.data),
                         copy.from.bytes, stream_));
  }

  CUresult wait() const noexcept {
    driver_.set_context(context_);
    return driver_.synchronize(stream_);
  }

  void require(CUresult result) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    driver_.error_string(result, &reason);
    fail(ErrorKind::kDevice, "the GPU failed to copy a request's tensor: {}",
         reason != nullptr ? reason : "unknown error");
  }

 private:
  const Driver driver_;
  CUcontext context_ = nullptr;
  CUstream stream_ = nullptr;
};

Copier::Copier() = default;
Copier::~Copier() = default;

void Copier::copy(const std::vector<Copy>& copies) {
  std::set<const Stream*> busy;
  try {
    for (const Copy& copy : copies) {
      expect(copy.from.bytes == copy.to.bytes, "a copy's two sides are of one size");
      if (copy.from.bytes == 0) continue;
      const Device device = copy.to.device.is_cuda() ? copy.to.device : copy.from.device;
      if (!device.is_cuda()) {
        std::memcpy(copy.to.data, copy.from.data, copy.from.bytes);
        continue;
      }
      std::unique_ptr<Stream>& stream = streams_[device.index];
      if (!stream) stream = std::make_unique<Stream>(device.index);
      busy.insert(stream.get());
      stream->queue(copy);
    }
    for (const Stream* stream : busy) stream->require(stream->wait());
  } catch (...) {
    for (const Stream* stream : busy) stream->wait();
    throw;
  }
}

}  // namespace steppe::triton
