// Fits the weights of the cost model to measured times.
#pragma once

#include <vector>

#include "cuda/calibration/calibration.h"

namespace steppe::cuda {

struct TimedCandidate {
  /// With the weights that follow from the chip's row.
  TileEstimate estimate;
  double nanoseconds = 0;
};

/// Every candidate for one product.
using TimedProblem = std::vector<TimedCandidate>;

struct Fit {
  Calibration calibration;
  /// By how much the model's choice is slower than the best candidate, on average: 0.05 for 5%. The second is for
  /// each problem when the weights are fitted to all the others.
  double loss_before = 0;
  double loss_after = 0;
};

/// For one problem, all of whose tiles the calibration has.
double loss_on(const TimedProblem& problem, const Calibration& calibration);

/// For problems of one operand type, at least one. Unless new weights choose better, it keeps the old ones.
Fit fit_weights(const std::vector<TimedProblem>& problems);

}  // namespace steppe::cuda
