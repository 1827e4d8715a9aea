#include "cpu/team.h"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "base/interrupt.h"

namespace steppe::cpu {

void for_each_on_team(std::int64_t count, int threads, const std::function<void(std::int64_t)>& work) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kLongShare{50};
  SharedFailure failure;
  std::atomic<int> finished_helpers = 0;
  // The team keeps its full size: libgomp ends the threads that a smaller team leaves over.
#pragma omp parallel num_threads(threads) if (count > 1)
  {
    const std::int64_t size = omp_get_num_threads();
    const std::int64_t member = omp_get_thread_num();
    const auto start_of = [&](std::int64_t index) { return count / size * index + std::min(index, count % size); };
    const auto take_share = [&] {
      for (std::int64_t i = start_of(member), end = start_of(member + 1); i < end; ++i) work(i);
    };
    if (member == 0) {
      failure.run_as_owner([&] {
        const Clock::time_point start = Clock::now();
        take_share();
        // OpenMP's barrier is quicker, but cannot poll. Shares are alike, so only after a long one is the wait long.
        if (Clock::now() - start > kLongShare) sleep_until([&] { return finished_helpers == size - 1; });
      });
    } else {
      if (member < count) failure.run_as_helper(std::ref(take_share));
      ++finished_helpers;
    }
  }
  failure.rethrow();
}

}  // namespace steppe::cpu
