#pragma once

#include <functional>

namespace steppe::cuda {

/// Has the process's one background thread call `job`, which must not throw, and then destroy it. Jobs go in order.
/// When the process exits, the job in hand finishes before the driver shuts down, and the rest are never called.
void run_in_background(std::function<void()> job);

}  // namespace steppe::cuda
