#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "cuda/runtime/execution_context.h"
#include "cuda/runtime/weights.h"
#include "plan/executable.h"

namespace steppe::cuda {

/// Puts runs of one plan into the CUDA graphs that callers capture. Safe to use from several threads, which make the
/// GPU's context current.
///
/// A replay may come at any time and on any stream, even after the session is gone. So a captured run has an arena of
/// its own, and the graph keeps that, the weights and the kernels.
class Capturer {
 public:
  /// `initial` has the addresses of the weights, and outlives this.
  Capturer(const LoadedPlan& loaded, const Frame& initial, std::shared_ptr<Budget> budget,
           std::shared_ptr<const Weights> weights)
      : loaded_(loaded), initial_(initial), budget_(std::move(budget)), weights_(std::move(weights)) {}

  /// As `Executable::enqueue`, for a stream that is capturing. A refusal or a `Replan` leaves the capture as it was.
  OrReplan<EnqueuedRun> capture(const std::vector<Tensor>& inputs, const std::vector<Destination>& outputs,
                                const Submission& submission);

 private:
  std::shared_ptr<Arenas> arenas_for(CUstream stream, cuuint64_t capture);

  const LoadedPlan& loaded_;
  const Frame& initial_;
  std::shared_ptr<Budget> budget_;
  std::shared_ptr<const Weights> weights_;
  std::mutex mutex_;
  // Runs that follow each other on one stream of one capture share their arenas.
  CUstream last_stream_ = nullptr;
  cuuint64_t last_capture_ = 0;
  std::weak_ptr<Arenas> last_arenas_;
};

}  // namespace steppe::cuda
