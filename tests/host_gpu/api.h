// What the driver's entry points share.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop
#include <fmt/core.h>

#include <functional>
#include <map>
#include <memory>
#include <string>

#include "chip.h"

namespace steppe::host_gpu {

struct Refusal {
  CUresult code;
  std::string why;
};

template <class... Args>
[[noreturn]] void refuse(CUresult code, fmt::format_string<Args...> format, Args&&... args) {
  throw Refusal{code, fmt::format(format, std::forward<Args>(args)...)};
}

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) refuse(CUDA_ERROR_INVALID_VALUE, format, std::forward<Args>(args)...);
}

/// Runs `body` under the one lock, and turns a refusal into its code. cuGetErrorString then gives the reason.
CUresult call(const std::function<void()>& body);

/// $STEPPE_HOST_DRIVER, such as 12000 for CUDA 12.0, or else the version of the headers.
int emulated_driver_version();

inline void require_launch_carveouts() {
  require(emulated_driver_version() >= 12060, "this driver has no carveout for a launch");
}

/// Both refuse when the thread has no current context.
int current_device();
const Chip& current_chip();

/// The live objects of one type. Work that is still queued may keep one alive after its handle is gone.
template <class Handle, class Object>
class Handles {
 public:
  static Handle add(std::shared_ptr<Object> object) {
    // Never reused, so that a stale handle is noticed. CUDA gives a meaning to the first few numbers.
    static std::uintptr_t last = 16;
    const auto handle = (Handle)++last;  // An integer or a pointer.
    live()[handle] = std::move(object);
    return handle;
  }

  static const std::shared_ptr<Object>& find(Handle handle) {
    const auto found = live().find(handle);
    if (found == live().end()) refuse(CUDA_ERROR_INVALID_HANDLE, "the handle was destroyed, or never made");
    return found->second;
  }

  static void remove(Handle handle) {
    find(handle);
    live().erase(handle);
  }

  /// Never destroyed: the engine gives handles back from its own static destructors.
  static std::map<Handle, std::shared_ptr<Object>>& live() {
    static auto& objects = *new std::map<Handle, std::shared_ptr<Object>>;
    return objects;
  }
};

}  // namespace steppe::host_gpu
