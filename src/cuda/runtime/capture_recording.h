#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cuda/runtime/execution_context.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// All the work of a run that is to join the caller's CUDA graph.
struct CaptureRecording {
  /// Within the GPU's memory.
  struct Copy {
    std::size_t calls_before = 0;
    const void* from = nullptr;
    void* to = nullptr;
    std::size_t bytes = 0;
  };

  std::vector<KernelCall> calls;
  std::vector<Copy> copies;
  /// The memory that was allocated for the work, besides the context's.
  std::vector<Tensor> allocated;
  /// What the caller asked for.
  std::vector<Tensor> outputs;
};

/// Takes a run's steps on `context` without touching the caller's stream. Fails, saying why, if no graph can hold them.
OrReplan<CaptureRecording> record_for_capture(ExecutionContext& context, const std::vector<Tensor>& inputs,
                                              const std::vector<Destination>& destinations,
                                              const Submission& submission);

}  // namespace steppe::cuda
