#include "cuda/calibration/fit.h"

#include <algorithm>
#include <cmath>

namespace steppe::cuda {
namespace {

constexpr int kSweeps = 300;
/// How firmly a weight is held to its usual value, and a problem's offset to zero, beside the pull of the samples.
constexpr double kPullOfUsualWeight = 0.01;
constexpr double kPullOfNoOffset = 0.1;

double least_time(const TimedProblem& problem) {
  return std::ranges::min(problem, {}, &TimedCandidate::nanoseconds).nanoseconds;
}

Calibration usual_calibration(const std::vector<TimedProblem>& problems) {
  Calibration usual;
  for (const TimedProblem& problem : problems) {
    for (const TimedCandidate& candidate : problem) usual.weights[candidate.estimate.tile] = candidate.estimate.weights;
  }
  return usual;
}

/// The median. Times in these units leave the tiles that were not measured comparable with those that were.
double nanoseconds_per_cycle(const std::vector<TimedProblem>& problems) {
  std::vector<double> ratios;
  for (const TimedProblem& problem : problems) {
    for (const auto& [estimate, nanoseconds] : problem)
      ratios.push_back(nanoseconds / cost_of(estimate.terms, estimate.weights));
  }
  const auto middle = ratios.begin() + std::ssize(ratios) / 2;
  std::ranges::nth_element(ratios, middle);
  return *middle;
}

/// One unknown of a ridge regression, with its column of the matrix.
struct Unknown {
  double value = 0;
  double usual = 0;
  double least = 0;
  double pull = 0;
  std::vector<std::pair<std::size_t, double>> column;

  /// One step of coordinate descent.
  void improve(std::vector<double>& residuals) {
    double squares = 0;
    double slope = 0;
    for (const auto& [row, entry] : column) squares += entry * entry, slope += entry * residuals[row];
    if (squares == 0) return;
    const double step = (slope / squares + pull * (usual - value)) / (1 + pull);
    const double change = std::max(value + step, least) - value;
    value += change;
    for (const auto& [row, entry] : column) residuals[row] -= entry * change;
  }
};

/// Non-negative least squares on relative errors. Each problem has an offset of its own, for what slows all its
/// candidates alike and so bears on no choice.
Calibration regress(const std::vector<TimedProblem>& problems, std::size_t left_out) {
  const double unit = nanoseconds_per_cycle(problems);
  Calibration result = usual_calibration(problems);
  std::map<std::string, std::array<Unknown, kCostTermCount>> weights;
  for (const auto& [tile, usual] : result.weights) {
    for (int term = 0; term < kCostTermCount; ++term)
      weights[tile].at(term) = {.value = usual.at(term), .usual = usual.at(term), .pull = kPullOfUsualWeight};
  }
  std::vector<Unknown> offsets(problems.size(), {.least = -HUGE_VAL, .pull = kPullOfNoOffset});
  std::vector<double> residuals;
  for (std::size_t i = 0; i < problems.size(); ++i) {
    if (i == left_out) continue;
    for (const auto& [estimate, nanoseconds] : problems[i]) {
      const double cycles = nanoseconds / unit;
      const double scale = 1 / cycles;
      for (int term = 0; term < kCostTermCount; ++term)
        weights[estimate.tile].at(term).column.emplace_back(residuals.size(), estimate.terms.at(term) * scale);
      offsets[i].column.emplace_back(residuals.size(), scale);
      residuals.push_back((cycles - cost_of(estimate.terms, estimate.weights)) * scale);
    }
  }
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (auto& [tile, unknowns] : weights) {
      for (Unknown& weight : unknowns) weight.improve(residuals);
    }
    for (Unknown& offset : offsets) offset.improve(residuals);
  }
  for (const auto& [tile, unknowns] : weights)
    std::ranges::transform(unknowns, result.weights[tile].begin(), &Unknown::value);
  return result;
}

}  // namespace

double loss_on(const TimedProblem& problem, const Calibration& calibration) {
  const auto expected = [&](const TimedCandidate& candidate) {
    return cost_of(candidate.estimate.terms, calibration.weights.at(candidate.estimate.tile));
  };
  return std::ranges::min(problem, {}, expected).nanoseconds / least_time(problem) - 1;
}

Fit fit_weights(const std::vector<TimedProblem>& problems) {
  Fit fit{.calibration = usual_calibration(problems)};
  const auto count = static_cast<double>(problems.size());
  for (std::size_t i = 0; i < problems.size(); ++i) {
    fit.loss_before += loss_on(problems[i], fit.calibration) / count;
    fit.loss_after += loss_on(problems[i], regress(problems, i)) / count;
  }
  if (fit.loss_after < fit.loss_before) {
    fit.calibration = regress(problems, problems.size());
  } else {
    fit.loss_after = fit.loss_before;
  }
  return fit;
}

}  // namespace steppe::cuda
