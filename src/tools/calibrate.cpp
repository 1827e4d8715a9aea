#include "steppe/calibrate.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/fail.h"
#include "base/switches.h"
#include "base/system.h"
#include "base/text.h"
#include "cpu/executable.h"
#include "cuda/backend.h"
#include "cuda/calibration/fit.h"
#include "cuda/calibration/store.h"
#include "cuda/card.h"
#include "measure/recorder.h"
#include "passes/passes.h"
#include "steppe/interrupt.h"
#include "steppe/terminal.h"
#include "tools/calibration_problems.h"
#include "tools/difference.h"

namespace steppe {
namespace {

constexpr double kNanosecondsPerSecond = 1e9;
/// A GPU's clocks fall while the host prepares a problem, and take a while to rise.
constexpr std::int64_t kWarmUpNanoseconds = 40'000'000;
constexpr std::int64_t kTimingNanoseconds = 80'000'000;
constexpr std::size_t kLeastSamples = 3;
constexpr std::size_t kMostSamples = 40;

Plan plan_of(const ProblemTensors& tensors, const Target& target) {
  return make_plan(optimize(tensors.graph(), target), target);
}

/// The mean of the faster half. Others' work only adds time, and many GPUs' clocks tick in whole microseconds.
double typical_time(std::vector<double> samples) {
  std::ranges::sort(samples);
  samples.resize((samples.size() + 1) / 2);
  return std::max(std::accumulate(samples.begin(), samples.end(), 0.0) / static_cast<double>(samples.size()), 1.0);
}

/// Every candidate for one problem, loaded on the GPU.
class Trials {
 public:
  /// Compiles the kernels.
  Trials(const CalibrationProblem& problem, const cuda::OperandTraits& operand, const SessionOptions& options)
      : problem_(problem),
        options_(options),
        tensors_(problem, operand.dtype),
        target_(cuda::target_of_device(options.device.value().index, operand.precision)) {
    cuda::Card& card = cuda::detach_card(target_);
    card.uses_sm90_kernels = false;
    card.trial = trial_;
    Plan plan = plan_of(tensors_, target_);
    cuda::list_kernels(plan, /*compile=*/true, options.cache_dir);
    expect(!trial_->candidates.empty(), "a problem of the calibration takes a matrix kernel");
  }

  /// Adds the candidates whose answer is not the CPU's to `wrong_answers`.
  cuda::TimedProblem run(std::vector<std::string>& wrong_answers) {
    const Device gpu = options_.device.value();
    const auto on_cpu = std::get<0>(cpu::make_executable(plan_of(tensors_, Target{}), core_count()));
    const Tensor expected = std::get<0>(on_cpu->run({tensors_.input()}, {{.wanted = true}})).front();
    const Tensor answer(expected.dtype(), expected.shape());
    const Tensor blank(expected.dtype(), expected.shape());
    std::memset(blank.data(), 0xff, blank.bytes());
    const Tensor output = allocate(expected.dtype(), expected.shape(), gpu);
    inputs_ = {copy_to(tensors_.input(), gpu)};
    outputs_ = {{.wanted = true, .device = gpu, .into = output}};

    const cuda::PlanLoader load = cuda::make_loader(gpu.index, options_);
    std::vector<std::unique_ptr<Executable>> executables;
    cuda::TimedProblem timed;
    for (trial_->chosen = 0; trial_->chosen < trial_->candidates.size(); ++trial_->chosen) {
      executables.push_back(std::get<0>(load(plan_of(tensors_, target_))));
      const cuda::TileEstimate& estimate = trial_->candidates[trial_->chosen];
      timed.push_back({estimate});
      copy(blank, output);
      executables.back()->run(inputs_, outputs_);
      copy(output, answer);
      if (std::memcmp(answer.data(), expected.data(), expected.bytes()) == 0) continue;
      if (const double error = measure_difference("", answer, expected).error; error != 0) {
        wrong_answers.push_back(fmt::format("{} with {} on the {}: off by {:.3g}", estimate.tile,
                                            counted(estimate.splits, "split"), problem_.name(), error));
      }
    }
    const std::vector<std::vector<double>> samples = time_in_turns(executables);
    for (std::size_t i = 0; i < timed.size(); ++i) timed[i].nanoseconds = typical_time(samples[i]);
    return timed;
  }

 private:
  /// Taking turns gives all of them the same clocks and temperature.
  std::vector<std::vector<double>> time_in_turns(const std::vector<std::unique_ptr<Executable>>& executables) const {
    std::vector<std::vector<double>> samples(executables.size());
    const auto take_turn = [&] {
      InterruptCheck::poll();
      for (std::size_t i = 0; i < executables.size(); ++i) samples[i].push_back(time_once(*executables[i]));
    };
    for (const std::int64_t end = RunLog::now() + kWarmUpNanoseconds; RunLog::now() < end;) take_turn();
    samples.assign(executables.size(), {});
    const std::int64_t end = RunLog::now() + kTimingNanoseconds;
    while (samples[0].size() < (RunLog::now() < end ? kMostSamples : kLeastSamples)) take_turn();
    return samples;
  }

  /// By the GPU's own clock, so without the call.
  double time_once(Executable& executable) const {
    RunLog log;
    call_with_log(log, [&] { executable.run(inputs_, outputs_); });
    expect(!log.launches.empty(), "a trial launches a kernel");
    return static_cast<double>(log.launches.back().end - log.launches.front().start);
  }

  const CalibrationProblem& problem_;
  const SessionOptions& options_;
  ProblemTensors tensors_;
  Target target_;
  std::shared_ptr<cuda::TileTrial> trial_ = std::make_shared<cuda::TileTrial>();
  std::vector<Tensor> inputs_;
  std::vector<Destination> outputs_;
};

int gpu_to_calibrate(const std::optional<Device>& asked) {
  if (asked && !asked->is_cuda()) fail(ErrorKind::kInvalidArgument, "only a GPU can be calibrated, and not the CPU");
  const std::optional<int> gpu = asked ? asked->index : first_usable_gpu();
  if (!gpu) fail(ErrorKind::kDevice, "there is no GPU to calibrate: {}", system_info().problem);
  cuda::require_usable(*gpu);
  return *gpu;
}

std::vector<const cuda::OperandTraits*> operands_to_calibrate(int gpu, const std::optional<Precision>& asked) {
  std::vector<const cuda::OperandTraits*> operands;
  for (const Precision precision : {Precision::kFp16, Precision::kTf32, Precision::kFp32}) {
    const Target target = cuda::target_of_device(gpu, asked.value_or(precision));
    const cuda::OperandTraits& operand =
        cuda::first_as_fast_as(cuda::card_of(target).operand(DType::kFloat32, target.precision));
    if (std::ranges::count(operands, &operand) == 0) operands.push_back(&operand);
  }
  return operands;
}

/// Fails now if it could not be written after the minute.
std::filesystem::path writable_calibration_file(const std::filesystem::path& cache_dir) {
  const std::filesystem::path file = cuda::calibration_file(cache_dir);
  if (file.empty())
    fail(ErrorKind::kInvalidArgument, "name a folder for the kernel cache, which keeps the calibration");
  std::error_code problem;
  std::filesystem::create_directories(file.parent_path(), problem);
  if (problem)
    fail(ErrorKind::kNoSuchFile, "cannot make the folder {}: {}", quote(file.parent_path().string()),
         problem.message());
  return file;
}

}  // namespace

CalibrationReport calibrate(const CalibrateOptions& options) {
  if (!(options.seconds >= 0))
    fail(ErrorKind::kInvalidArgument, "the seconds are {}, but must be 0 or more", options.seconds);
  if (switches::kTile.number(-1) >= 0)
    fail(ErrorKind::kInvalidArgument, "a calibration tries every tile, so ${} must not be set", switches::kTile.name);
  const int gpu = gpu_to_calibrate(options.device);
  const std::filesystem::path file = writable_calibration_file(options.cache_dir);
  const SessionOptions session{.device = Device::cuda(gpu), .cache_dir = options.cache_dir};
  const std::vector<const cuda::OperandTraits*> operands = operands_to_calibrate(gpu, options.precision);
  CalibrationReport report{.gpu = system_info().gpus[gpu]};
  for (const cuda::OperandTraits* operand : operands) report.types.push_back({.name = std::string(operand->name)});

  const std::vector<CalibrationProblem> problems = calibration_problems(report.gpu.multiprocessors);
  std::vector<std::vector<cuda::TimedProblem>> timed(operands.size());
  ProgressLine progress("Calibrating");
  double seconds = 0;
  for (const CalibrationProblem& problem : problems) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      Trials trials(problem, *operands[i], session);
      const std::int64_t start = RunLog::now();
      timed[i].push_back(trials.run(report.wrong_answers));
      seconds += static_cast<double>(RunLog::now() - start) / kNanosecondsPerSecond;
      CalibratedType& type = report.types[i];
      ++type.problems;
      for (const cuda::TimedCandidate& candidate : timed[i].back()) {
        ++type.trials;
        type.best_teraflops = std::max(type.best_teraflops, problem.flops() / candidate.nanoseconds / 1e3);
      }
    }
    if (seconds >= options.seconds) break;
    progress.advance_to(std::max(seconds / options.seconds,
                                 static_cast<double>(timed[0].size()) / static_cast<double>(problems.size())));
  }

  cuda::Calibration calibration;
  for (std::size_t i = 0; i < operands.size(); ++i) {
    cuda::Fit fit = cuda::fit_weights(timed[i]);
    report.types[i].loss_before = fit.loss_before;
    report.types[i].loss_after = fit.loss_after;
    calibration.weights.merge(fit.calibration.weights);
  }
  if (!report.wrong_answers.empty()) return report;
  cuda::store_calibration(file, report.gpu, calibration);
  report.file = file;
  return report;
}

}  // namespace steppe
