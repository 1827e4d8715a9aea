#include "base/helper_threads.h"

#include <system_error>
#include <utility>

#include "base/signals.h"
#include "base/system.h"

namespace steppe {

HelperThreads::HelperThreads(int count, const std::function<void()>& serve) {
  try {
    for (int i = 0; i < count; ++i) {
      std::thread thread = start_background_thread(serve);
      threads_.push_back(thread.native_handle());
      thread.detach();
    }
  } catch (const std::system_error&) {
    return;  // Their users manage with fewer, or with none.
  }
}

void HelperThreads::keep_off_this_core() {
  const int core = current_core();
  if (std::exchange(avoided_core_, core) != core) keep_off_core(threads_, core);
}

}  // namespace steppe
