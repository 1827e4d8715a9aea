#pragma once

#include <optional>

#include "api.h"
#include "steppe/session.h"

namespace steppe::ort {

struct ProviderOptions {
  SessionOptions session;
  /// ONNX Runtime gives and takes tensors in GPU memory.
  bool has_gpu_tensors = false;
  /// The caller's stream, or null.
  void* stream = nullptr;
};

/// The provider's options among a session's. Fails on a wrong one, and if they ask for no device and no GPU is usable.
/// `tensors_gpu` is the GPU of the chosen listing of `kCudaProviderName`, or nothing for the other provider.
ProviderOptions read_options(const OrtSessionOptions* session_options, std::optional<int> tensors_gpu);

}  // namespace steppe::ort
