#include "cuda/runtime/pending_work.h"

#include <map>
#include <utility>

#include "base/interrupt.h"

namespace steppe::cuda {

PendingWork& PendingWork::on(int device) {
  static auto* const mutex = new std::mutex;
  static auto* const by_device = new std::map<int, PendingWork>;
  const std::lock_guard lock(*mutex);
  return (*by_device)[device];
}

void PendingWork::add_run(Owned<CUevent> event, std::vector<Tensor> tensors) {
  const std::lock_guard lock(mutex_);
  runs_.push_back({std::move(event), std::move(tensors)});
  has_runs_ = true;
}

void PendingWork::wait() {
  if (has_runs_) {
    sleep_until([this] {
      drop_ended_runs();
      return !has_runs_;
    });
  }
  if (const std::uint64_t requested = requested_syncs_; finished_syncs_ < requested) {
    check(driver().cuCtxSynchronize(), "finish its work");
    finished_syncs_ = requested;  // A slower thread may set it back, which costs one more wait.
  }
}

void PendingWork::drop_ended_runs() {
  // Declared before the lock, since the owner of a tensor may need Python's GIL.
  std::list<Run> ended;
  const std::lock_guard lock(mutex_);
  while (!runs_.empty() && started_driver().cuEventQuery(runs_.front().end.get()) != CUDA_ERROR_NOT_READY)
    ended.splice(ended.end(), runs_, runs_.begin());
  has_runs_ = !runs_.empty();
}

}  // namespace steppe::cuda
