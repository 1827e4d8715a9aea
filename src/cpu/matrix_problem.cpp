#include "cpu/matrix_problem.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace steppe::cpu {
namespace {

/// A core with AVX2 does this many multiply-adds in about 0.15 s.
constexpr double kMostProductsPerThread = 1LL << 32;
/// With fewer rows, a product spends its time on reading the weight.
constexpr std::int64_t kLeastRows = 32;

/// Keeps `count` positions of `axis` from `first` on, and returns how many elements lie before them.
std::int64_t narrow(std::vector<std::int64_t>& extents, std::size_t axis, std::int64_t first, std::int64_t count) {
  extents[axis] = count;
  return first * std::accumulate(extents.begin() + axis + 1, extents.end(), std::int64_t{1}, std::multiplies<>());
}

/// The call that makes these positions of an axis of the output, before which all axes have extent 1.
MatrixCall part_of(MatrixCall call, const prim::Conv* conv, std::size_t axis, std::int64_t first, std::int64_t count) {
  MatrixProblem& problem = call.problem;
  call.output += narrow(problem.output, axis, first, count) * kSumBytes;
  if (conv == nullptr && axis == 0) {
    call.weight += narrow(problem.weight, axis, first, count) * call.operand_bytes;
    problem.weight_is_constant = false;
  }
  if (conv != nullptr && axis > 0) {
    const std::size_t side = axis - 1;
    const prim::Window& window = conv->window;
    const std::int64_t begin = first * window.strides[side] - problem.before[side];
    const std::int64_t end =
        begin + (count - 1) * window.strides[side] + (window.taps[side] - 1) * window.dilations[side] + 1;
    first = std::clamp<std::int64_t>(begin, 0, problem.input[axis]);
    count = std::clamp<std::int64_t>(end, 0, problem.input[axis]) - first;
    problem.before[side] = first - begin;
    problem.after[side] = end - first - count;
  }
  call.input += narrow(problem.input, axis, first, count) * call.operand_bytes;
  return call;
}

}  // namespace

std::int64_t size_of_axes(const std::vector<std::int64_t>& extents, std::size_t dropped) {
  return std::accumulate(extents.begin(), extents.end() - dropped, std::int64_t{1}, std::multiplies<>());
}

MatrixBatch batch_of(const MatrixProblem& problem) {
  const std::int64_t count = size_of_axes(problem.weight, 2);
  return {count, size_of_axes(problem.input, 1) / count, problem.input.back(), problem.weight.back()};
}

std::optional<std::array<MatrixCall, 2>> halve_if_long(const MatrixCall& call, const prim::Conv* conv) {
  const MatrixProblem& given = call.problem;
  const std::int64_t depth = conv != nullptr ? size_of_axes(given.weight) / given.weight[0] : given.input.back();
  const double products = static_cast<double>(size_of_axes(given.output)) * static_cast<double>(depth);
  if (products <= kMostProductsPerThread * given.threads) return std::nullopt;

  MatrixCall whole = call;
  if (conv == nullptr) {
    const MatrixBatch all = batch_of(given);
    if (all.count == 1 && all.rows < 2 * kLeastRows) return std::nullopt;
    whole.problem.input = {all.count, all.rows, depth};
    whole.problem.weight = {all.count, depth, all.columns};
    whole.problem.output = {all.count, all.rows, all.columns};
  }
  // A half is contiguous only along the first axis that has more than one position.
  const std::vector<std::int64_t>& output = whole.problem.output;
  for (std::size_t axis = 0; axis + 1 < output.size(); ++axis) {
    const std::int64_t half = output[axis] / 2;
    if (half > 0)
      return std::array{part_of(whole, conv, axis, 0, half), part_of(whole, conv, axis, half, output[axis] - half)};
    if (whole.problem.input[axis] > 1) break;
  }
  return std::nullopt;
}

}  // namespace steppe::cpu
