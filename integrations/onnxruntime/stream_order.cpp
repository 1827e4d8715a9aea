#include "stream_order.h"

#include <utility>

#include "steppe/synchronize.h"

namespace steppe::ort {

StreamOrder& StreamOrder::of_thread() {
  thread_local StreamOrder order;
  return order;
}

std::vector<std::string> StreamOrder::begin_run(Device device, void* stream, bool skips_wait) {
  std::vector<std::string> errors;
  while (!unchecked_.empty() && unchecked_.front().is_done()) {
    try {
      check_oldest();
    } catch (const Error& error) {
      errors.emplace_back(error.what());
    }
  }
  run_ = Run{device, stream, skips_wait};
  return errors;
}

void StreamOrder::add(RunHandle handle) {
  if (run_ && run_->skips_wait) {
    unchecked_.push_back(std::move(handle));
  } else {
    handle.wait();
  }
}

void StreamOrder::wait() {
  if (run_) synchronize_stream(run_->device, run_->stream);
  while (!unchecked_.empty()) check_oldest();
}

void StreamOrder::check_oldest() {
  const RunHandle oldest = std::move(unchecked_.front());
  unchecked_.pop_front();
  try {
    oldest.wait();
  } catch (const Error& error) {
    throw Error(error.kind(), std::string("a run that was not waited for has failed: ") + error.what());
  }
}

}  // namespace steppe::ort
