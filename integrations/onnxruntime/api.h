// ONNX Runtime's C interface, with exceptions on this side of it and statuses on the other.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <string>
#include <type_traits>
#include <vector>

#include "steppe/tensor.h"

namespace steppe::ort {

/// The plugin asks for this version of the interface, whatever its headers', so that one build serves every release.
constexpr std::uint32_t kApiVersion = 23;
constexpr const char* kProviderName = "SteppeExecutionProvider";
/// The provider whose tensors ONNX Runtime keeps on the GPU. The library gives it when it is registered by this name.
constexpr const char* kCudaProviderName = "SteppeCudaExecutionProvider";
constexpr std::uint32_t kNvidia = 0x10de;

/// Returns false if this ONNX Runtime is too old.
bool connect(const OrtApiBase& base);
const OrtApi& api();
/// The 23 of 1.23.2.
int ort_release();
/// False for 1.23.0 alone, which puts copy nodes that nothing can run between a plugin and its CPU provider.
bool can_share_graphs();

/// Throws the status, unless it is success.
void check(OrtStatus* status);
/// The status for the exception that is being handled.
OrtStatus* current_status() noexcept;

template <class Body>
OrtStatus* guarded(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    return current_status();
  }
}

/// What one of the interface's getters writes to its last argument.
template <class Subject, class Value>
Value get(OrtStatus* (*getter)(const Subject*, Value*), std::type_identity_t<const Subject*> subject) {
  Value value{};
  check(getter(subject, &value));
  return value;
}

/// The entries of a list, from the pair of functions that count and fetch them.
template <class Subject, class Entry>
std::vector<Entry> get_all(OrtStatus* (*count)(const Subject*, std::size_t*),
                           OrtStatus* (*fetch)(const Subject*, Entry*, std::size_t),
                           std::type_identity_t<const Subject*> subject) {
  std::vector<Entry> entries(get(count, subject));
  if (!entries.empty()) check(fetch(subject, entries.data(), entries.size()));
  return entries;
}

void log(const OrtLogger* logger, OrtLoggingLevel level, const std::string& message);

using KeyValuePairs = std::unique_ptr<OrtKeyValuePairs, void (*)(OrtKeyValuePairs*)>;

/// A view of a value, taken to be in host memory. Steppe must have its type.
Tensor view_of(const OrtValue* value);

}  // namespace steppe::ort
