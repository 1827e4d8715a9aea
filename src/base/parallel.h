#pragma once

#include <cstddef>
#include <functional>

namespace steppe {

/// Calls `work(i)` for each i below `count` on short-lived threads, one for each core, and rethrows the first failure.
/// It polls the caller's `InterruptCheck`. After a failure or an interrupt, polls in `work` throw on the other threads.
/// For load-time work: starting the threads costs too much for a run.
void for_each_in_parallel(std::size_t count, const std::function<void(std::size_t)>& work);

}  // namespace steppe
