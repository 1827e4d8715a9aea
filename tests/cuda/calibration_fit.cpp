// Calibrates an imagined card, whose times are those of an H100's cost model with noise and a floor set by memory,
// starting from an RTX 4070's weights. Prints the losses before and after, and on a card's other problems.
#include <fmt/format.h>

#include <algorithm>
#include <random>

#include "cuda/calibration/fit.h"
#include "cuda/kernels/matmul/sm80/cost.h"
#include "tools/calibration_problems.h"

namespace steppe::cuda {
namespace {

/// The problems of a card with `multiprocessors`, on the H100.
std::vector<TimedProblem> timed_problems(int multiprocessors) {
  const Card real(90);
  Card assumed = real;
  assumed.rates = &chip_for(89);
  const OperandTraits& operand = real.operand(DType::kFloat16, Precision::kFp16);
  const sm80::LoaderCost copied{.is_copied = true, .uses_cp_async = true, .registers_per_vector = 1};
  std::minstd_rand random(multiprocessors);
  std::uniform_real_distribution noise(0.99, 1.01);
  std::vector<TimedProblem> timed;
  for (const CalibrationProblem& problem : calibration_problems(multiprocessors)) {
    const std::vector<Sm80Tile> tiles = sm80::tiles_for(problem.outputs, operand, copied, copied, real);
    const sm80::CostModel truth(tiles, operand, real);
    const sm80::CostModel belief(tiles, operand, assumed);
    const sm80::ProblemShape shape{.m = problem.rows,
                                   .n = problem.outputs,
                                   .k = problem.depth(),
                                   .most_splits = std::max<std::int64_t>(problem.depth() / 256, 1)};
    const double floor = 2.0 * static_cast<double>(problem.rows * (problem.channels + problem.outputs)) / 3000;
    TimedProblem& candidates = timed.emplace_back();
    for (const sm80::Schedule& schedule : truth.candidates(shape)) {
      const TileEstimate exact = truth.estimate(shape, schedule);
      candidates.push_back({belief.estimate(shape, schedule),
                            std::max(cost_of(exact.terms, exact.weights) / 1.7, floor) * noise(random)});
    }
  }
  return timed;
}

}  // namespace
}  // namespace steppe::cuda

int main() {
  using namespace steppe::cuda;
  const Fit fit = fit_weights(timed_problems(132));
  const std::vector<TimedProblem> unseen = timed_problems(301);
  double loss = 0;
  for (const TimedProblem& problem : unseen) loss += loss_on(problem, fit.calibration);
  fmt::print("{} {} {}\n", fit.loss_before, fit.loss_after, loss / static_cast<double>(unseen.size()));
}
