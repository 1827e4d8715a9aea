#include "tools/calibration_problems.h"

#include <fmt/format.h>

#include <cstring>
#include <random>

#include "base/dtype.h"
#include "ir/builder.h"

namespace steppe {
namespace {

constexpr std::int64_t kImageWidth = 14;

Tensor small_integers(DType dtype, std::vector<std::int64_t> shape) {
  constexpr int kChoices = 5;
  const Tensor choices(dtype, {kChoices});
  for (int i = 0; i < kChoices; ++i) write_element(choices.data(), dtype, i, to_bits(i - 2, dtype));
  Tensor tensor(dtype, std::move(shape));
  const std::size_t bytes = size_of(dtype);
  std::minstd_rand random(tensor.size());
  for (std::int64_t i = 0; i < tensor.size(); ++i) {
    std::memcpy(static_cast<char*>(tensor.data()) + i * bytes,
                static_cast<const char*>(choices.data()) + random() % kChoices * bytes, bytes);
  }
  return tensor;
}

}  // namespace

std::string CalibrationProblem::name() const {
  return fmt::format("{} {} x {} x {}", taps > 1 ? "convolution" : "product", rows, outputs, depth());
}

std::vector<CalibrationProblem> calibration_problems(int multiprocessors) {
  const auto each = [&](std::int64_t rows_of_one) { return rows_of_one * multiprocessors; };
  // clang-format off
  std::vector<CalibrationProblem> problems{
      {each(5), 64, 512},       {each(6), 128, 128, 3},   {each(2000), 32, 32, 3},  {each(24), 768, 768},
      {each(300), 256, 64},     {each(60), 96, 96, 3},    {128, 768, 3072},         {each(190), 64, 64, 3},
      {each(8), 512, 256, 3},   {each(46), 1024, 1024},   {196, 256, 256, 3},       {each(100), 128, 512},
      {each(480), 128, 64},     {each(8), 3072, 768},     {each(48), 256, 256, 3},  {each(30), 192, 48, 3},
      {56, 2048, 512},          {each(400), 32, 32, 3},   {each(500), 64, 128, 3},  {each(22), 768, 3072},
      {each(24), 64, 64, 3},    {each(30), 256, 512, 3},  {each(6), 512, 128},      {each(95), 128, 128, 3},
      {384, 2304, 768},         {each(30), 512, 256},     {each(12), 512, 2048},    {56, 512, 512, 3},
      {each(15), 256, 160, 3},  {each(500), 64, 256},     {each(64), 384, 384},     {each(1500), 32, 64, 3},
      {each(12), 512, 512, 3},  {196, 1024, 256},         {each(120), 128, 256, 3}, {each(30), 32, 64, 3},
      {each(14), 2048, 512},    {each(24), 256, 64},      {each(200), 128, 256},    {each(260), 128, 64, 3},
      {each(3), 768, 768},      {each(80), 48, 48, 3},    {each(150), 512, 128},    {each(10), 256, 256, 3},
      {each(1000), 64, 64, 3},  {16, 1024, 4096},         {each(40), 128, 96},      {each(480), 64, 32, 3},
      {each(90), 768, 1536},    {each(20), 192, 192, 3},  {each(70), 256, 1024},    {each(8), 384, 96, 3},
  };
  // clang-format on
  for (CalibrationProblem& problem : problems) {
    if (problem.taps > 1) problem.rows = (problem.rows + kImageWidth - 1) / kImageWidth * kImageWidth;
  }
  return problems;
}

ProblemTensors::ProblemTensors(const CalibrationProblem& problem, DType dtype)
    : taps_(problem.taps),
      x_(small_integers(
          dtype, taps_ > 1 ? std::vector<std::int64_t>{1, problem.rows / kImageWidth, kImageWidth, problem.channels}
                           : std::vector{problem.rows, problem.channels})),
      weight_(small_integers(dtype, taps_ > 1 ? std::vector{problem.outputs, taps_, taps_, problem.channels}
                                              : std::vector{problem.channels, problem.outputs})),
      bias_(small_integers(dtype, {problem.outputs})) {}

std::unique_ptr<Graph> ProblemTensors::graph() const {
  auto graph = std::make_unique<Graph>();
  Builder b(*graph);
  const Value x = b.input("x", x_.dtype(), Shape(x_.shape().begin(), x_.shape().end()));
  const Value weight = b.constant(weight_);
  const std::vector<Dim> padding(2, taps_ / 2);
  const prim::Window window{
      .taps = {taps_, taps_}, .strides = {1, 1}, .dilations = {1, 1}, .before = padding, .after = padding};
  const Value sums = taps_ > 1 ? b.conv(x, weight, window, 1) : b.matmul(x, weight);
  graph->outputs = {b.max(sums + b.constant(bias_), b.scalar(x.dtype(), 0))};
  return graph;
}

}  // namespace steppe
