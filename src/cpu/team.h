#pragma once

#include <cstdint>
#include <functional>

namespace steppe::cpu {

/// Calls `work(i)` for each i below `count` on an OpenMP team, of which each thread takes one range. It rethrows the
/// first failure. After a failure or an interrupt, polls in `work` throw on the other threads.
void for_each_on_team(std::int64_t count, int threads, const std::function<void(std::int64_t)>& work);

}  // namespace steppe::cpu
