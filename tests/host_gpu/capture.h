// Stream capture: what it records, and how it restricts other calls.
#pragma once

#include "api.h"

namespace steppe::host_gpu {

/// For a call that CUDA counts as potentially unsafe. If the thread's capture mode forbids such calls now, it spoils
/// the captures that are the reason, and refuses.
void require_capture_allows(const char* function);
/// The same, for a call that conflicts with any capture in any mode.
void require_no_capture(const char* function);
/// The same, for a call that conflicts with the capture of this stream in any mode.
void require_not_captured(CUstream stream, const char* function);

/// If the stream is being captured, adds `work` to its graph and returns true.
bool capture_work(CUstream stream, const std::function<void()>& work);

}  // namespace steppe::host_gpu
