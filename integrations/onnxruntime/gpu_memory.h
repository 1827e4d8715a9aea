// The GPU memory that ONNX Runtime holds tensors in, and its copies to and from there.
#pragma once

#include <memory>

#include "api.h"

namespace steppe::ort {

using MemoryInfo = std::unique_ptr<OrtMemoryInfo, void (*)(OrtMemoryInfo*)>;

/// With OrtReadOnlyAllocator, it describes the memory that ONNX Runtime puts initializers in.
MemoryInfo describe_gpu_memory(int gpu, OrtAllocatorType type);

/// Takes memory from Steppe's pool. `info` is from `describe_gpu_memory`, and outlives it.
class GpuAllocator : public OrtAllocator {
 public:
  explicit GpuAllocator(const OrtMemoryInfo* info);

 private:
  void* take(std::size_t bytes) const noexcept;

  const OrtMemoryInfo* info_;
  Device device_;
  bool is_for_initializers_;
};

/// Copies between the host and NVIDIA's GPUs, and waits for each copy. It deletes itself when it is released.
struct DataTransfer : OrtDataTransferImpl {
  DataTransfer();
};

/// A value on any device. If its memory is from a `GpuAllocator`, the tensor keeps that alive.
Tensor tensor_of(const OrtValue* value);
/// Whether it is ONNX Runtime's copy of an initializer, and so nothing that a caller has fed.
bool is_initializer(const OrtValue* value);

}  // namespace steppe::ort
