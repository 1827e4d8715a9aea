// The functions that Triton looks for in a backend's library.
#include <memory>

#include "base/fail.h"
#include "instance.h"
#include "served_model.h"

namespace steppe::triton {
namespace {

template <class Work>
api::Error* guarded(const Work& work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return to_triton(error);
  }
}

ServedModel* state_of(api::Model* model) {
  return static_cast<ServedModel*>(get(api::TRITONBACKEND_ModelState, model));
}

Instance* state_of(api::Instance* instance) {
  return static_cast<Instance*>(get(api::TRITONBACKEND_ModelInstanceState, instance));
}

}  // namespace

#pragma GCC visibility push(default)
// NOLINTBEGIN(readability-identifier-naming, bugprone-unused-return-value)
extern "C" {

api::Error* TRITONBACKEND_Initialize(api::Backend* /*backend*/) {
  return guarded([] {
    std::uint32_t major = 0;
    std::uint32_t minor = 0;
    check(api::TRITONBACKEND_ApiVersion(&major, &minor));
    if (major == api::kMajorVersion) return;
    fail(ErrorKind::kUnsupported, "this Triton has version {}.{} of the backend interface, but Steppe needs {}.x",
         major, minor, api::kMajorVersion);
  });
}

api::Error* TRITONBACKEND_ModelInitialize(api::Model* handle) {
  return guarded([&] {
    auto model = std::make_unique<ServedModel>(handle);
    check(TRITONBACKEND_ModelSetState(handle, model.get()));
    model.release();
  });
}

api::Error* TRITONBACKEND_ModelFinalize(api::Model* handle) {
  return guarded([&] { delete state_of(handle); });
}

api::Error* TRITONBACKEND_ModelInstanceInitialize(api::Instance* handle) {
  return guarded([&] {
    auto instance = std::make_unique<Instance>(handle, *state_of(get(api::TRITONBACKEND_ModelInstanceModel, handle)));
    check(TRITONBACKEND_ModelInstanceSetState(handle, instance.get()));
    instance.release();
  });
}

api::Error* TRITONBACKEND_ModelInstanceFinalize(api::Instance* handle) {
  return guarded([&] { delete state_of(handle); });
}

// After an error, Triton ends the requests itself.
api::Error* TRITONBACKEND_ModelInstanceExecute(api::Instance* handle, api::Request** requests, std::uint32_t count) {
  return guarded([&] { state_of(handle)->execute({requests, count}); });
}
}
// NOLINTEND(readability-identifier-naming, bugprone-unused-return-value)
#pragma GCC visibility pop

}  // namespace steppe::triton
