#include "cuda/driver/budget.h"

#include "base/fail.h"

namespace steppe::cuda {

bool Budget::Share::try_to_grow_to(std::size_t bytes) {
  const std::size_t more = bytes - bytes_;
  std::size_t used = budget_.used_;
  while (budget_.limit_ == 0 || more <= budget_.limit_ - used) {
    if (!budget_.used_.compare_exchange_weak(used, used + more)) continue;
    bytes_ = bytes;
    return true;
  }
  return false;
}

void Budget::Share::grow_to(std::size_t bytes, const char* purpose) {
  if (try_to_grow_to(bytes)) return;
  const auto mebibytes = [](std::size_t count) { return static_cast<double>(count) / (1 << 20); };
  fail(ErrorKind::kOutOfMemory,
       "out of GPU memory: the session holds {:.1f} MiB and needs {:.1f} MiB more for {}, but its gpu_mem_limit is "
       "{:.1f} MiB",
       mebibytes(budget_.used_), mebibytes(bytes - bytes_), purpose, mebibytes(budget_.limit_));
}

void Budget::Share::shrink_to(std::size_t bytes) {
  budget_.used_ -= bytes_ - bytes;
  bytes_ = bytes;
}

}  // namespace steppe::cuda
