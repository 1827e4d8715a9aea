// Stream capture, as far as it restricts other calls. What is captured is not recorded.
#pragma once

namespace steppe::host_gpu {

/// For a call that CUDA counts as potentially unsafe. If the thread's capture mode forbids such calls now, it spoils
/// the captures that are the reason, and refuses.
void require_capture_allows(const char* function);
/// The same, for a call that conflicts with any capture in any mode.
void require_no_capture(const char* function);

}  // namespace steppe::host_gpu
