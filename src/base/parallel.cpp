#include "base/parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <system_error>
#include <vector>

#include "base/interrupt.h"
#include "base/system.h"

namespace steppe {

void for_each_in_parallel(std::size_t count, const std::function<void(std::size_t)>& work) {
  std::atomic<std::size_t> next = 0;
  SharedFailure failure;
  const auto drain = [&] {
    for (std::size_t i = next++; i < count && !failure.has_failed(); i = next++) {
      InterruptCheck::poll();
      work(i);
    }
  };
  {
    std::vector<std::future<void>> helpers;
    try {
      for (std::size_t i = 1; i < std::min<std::size_t>(count, core_count()); ++i)
        helpers.push_back(std::async(std::launch::async, [&] { failure.run_as_helper(drain); }));
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the threads that did start are enough.
    }
    failure.run_as_owner([&] {
      drain();
      for (const std::future<void>& helper : helpers) {
        while (helper.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) InterruptCheck::poll();
      }
    });
  }
  failure.rethrow();
}

}  // namespace steppe
