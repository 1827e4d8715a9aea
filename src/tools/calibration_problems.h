// The products and convolutions that a calibration times.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace steppe {

/// relu(x w + bias), where x has `rows` pixels. With 3 taps it is a convolution of 3 by 3.
struct CalibrationProblem {
  std::int64_t rows = 0;
  std::int64_t outputs = 0;
  std::int64_t channels = 0;
  std::int64_t taps = 1;

  std::int64_t depth() const { return taps * taps * channels; }
  double flops() const { return 2.0 * static_cast<double>(rows * outputs * depth()); }
  /// Such as "convolution 784 x 128 x 1152", for M, N and K.
  std::string name() const;
};

/// From less than one wave of a card with so many multiprocessors to several. Any start of the list is a mixture.
std::vector<CalibrationProblem> calibration_problems(int multiprocessors);

/// A problem's tensors are small integers, so every kernel must give exactly the same result.
class ProblemTensors {
 public:
  ProblemTensors(const CalibrationProblem& problem, DType dtype);

  const Tensor& input() const { return x_; }
  /// It has that one input, and one output.
  std::unique_ptr<Graph> graph() const;

 private:
  std::int64_t taps_;
  Tensor x_;
  Tensor weight_;
  Tensor bias_;
};

}  // namespace steppe
