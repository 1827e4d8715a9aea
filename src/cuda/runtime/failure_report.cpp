#include "cuda/runtime/failure_report.h"

#include <atomic>

namespace steppe::cuda {

void FailureReport::raise(bool clears) const {
  if (!loaded) return;
  const std::atomic_ref word(*static_cast<std::uint32_t*>(words.get()));
  const std::uint32_t code = clears ? word.exchange(0) : word.load();
  if (code == 0) return;
  Frame frame(loaded->plan);
  for (int id = 0; id < std::ssize(symbols); ++id) frame.values.set_symbol(id, symbols[id]);
  for (const int count : loaded->counts) frame.values.await_count(count);
  frame.values.fetch_counts_with([this] { return static_cast<const std::int64_t*>(words.get()) + 1; });
  loaded->raise_failure(code, frame);
}

}  // namespace steppe::cuda
