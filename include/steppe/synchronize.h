#pragma once

#include "steppe/tensor.h"

namespace steppe {

/// Waits for all the work that this process has queued on the GPU, on any stream. For the CPU it does nothing.
///
/// A run follows the default stream by itself. This is for memory that some other stream may still be using.
STEPPE_API void synchronize(Device device);

/// Waits for one stream of the GPU, a cudaStream_t or CUstream. Fails if it is being captured.
STEPPE_API void synchronize_stream(Device device, void* stream);

/// Puts the wait for all streams off until Steppe's next run, copy or allocation on the GPU.
///
/// This is for destructors and finalisers. They may run while a stream is being captured, which a wait would spoil.
STEPPE_API void synchronize_before_next_use(Device device);

}  // namespace steppe
