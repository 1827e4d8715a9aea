#include "steppe/measure.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "base/system.h"
#include "measure/recorder.h"
#include "onnx/model.h"
#include "steppe/device.h"
#include "steppe/terminal.h"

namespace steppe {
namespace {

constexpr std::int64_t kSecond = 1'000'000'000;
constexpr std::int64_t kLeastRuns = 5;
constexpr std::int64_t kUsualMostRuns = 50;
constexpr std::int64_t kMostRuns = 100'000;
/// A shape is recorded at its second sight, and a GPU's clocks take a while to rise.
constexpr int kLeastWarmUpRounds = 3;
constexpr std::int64_t kGpuWarmUp = kSecond / 5;
/// For a graph that is being built in the background.
constexpr std::int64_t kLongestWarmUp = 5 * kSecond;
constexpr std::size_t kUsualMarks = 1024;

std::map<std::string, std::string> describe_environment(const Session& session, const SessionOptions& options) {
  std::map<std::string, std::string> entries{{"version", version()},
                                             {"device", name_of(session.device())},
                                             {"precision", std::string(name_of(session.precision()))},
                                             {"cpu", processor_name()},
                                             {"system", system_name()}};
  if (session.device().is_cuda()) {
    entries["gpu"] = system_info().gpus.at(session.device().index).name;
    entries["driver"] = system_info().driver_version;
    entries["nvrtc"] = system_info().nvrtc_version;
  } else {
    entries["threads"] = std::to_string(options.threads > 0 ? options.threads : core_count());
  }
  if (!options.keep_fp32.empty()) entries["keep_fp32"] = fmt::format("{}", fmt::join(options.keep_fp32, ","));
  return entries;
}

/// The calls of a session on one set of inputs.
class Caller {
 public:
  Caller(const Session& session, std::vector<NamedTensor> inputs, bool without_copies)
      : session_(session), inputs_(std::move(inputs)) {
    if (!without_copies || !session.device().is_cuda()) return;
    for (NamedTensor& input : inputs_) input.tensor = copy_to(input.tensor, session.device());
    for (const ValueInfo& output : session.info().outputs) outputs_.push_back({output.name, session.device(), {}});
  }

  /// In the model's order, whichever the caller's is.
  std::string shapes() const {
    std::vector<std::string> texts;
    for (const auto* declared : {&session_.info().inputs, &session_.info().optional_inputs}) {
      for (const ValueInfo& info : *declared) {
        const auto input = std::ranges::find(inputs_, info.name, &NamedTensor::name);
        if (input == inputs_.end()) continue;
        const std::vector<std::int64_t>& shape = input->tensor.shape();
        texts.push_back(shape.empty() ? "scalar" : fmt::format("{}", fmt::join(shape, "x")));
      }
    }
    return fmt::format("{}", fmt::join(texts, " "));
  }

  /// Returns the nanoseconds that it took.
  std::int64_t call() const {
    const std::int64_t start = RunLog::now();
    const std::vector<Tensor> results = outputs_.empty() ? session_.run(inputs_) : session_.run(inputs_, outputs_);
    return RunLog::now() - start;
  }

  /// Returns when it ended.
  std::int64_t call_with(RunLog& log) const {
    log.marks.reserve(kUsualMarks);
    log.marks = {{Activity::kPreparing, RunLog::now()}};
    const auto detach = [](RunLog*) { RunLog::current() = nullptr; };
    RunLog::current() = &log;
    std::unique_ptr<RunLog, decltype(detach)> attached(&log, detach);
    const std::vector<Tensor> results = outputs_.empty() ? session_.run(inputs_) : session_.run(inputs_, outputs_);
    const std::int64_t end = RunLog::now();
    attached.reset();
    if (log.collect) log.collect();
    return end;
  }

  /// Until calls with and without the profiler, which have a graph each, go as they will from then on. Says whether
  /// they replay their graphs.
  bool warm_up(RunLog& log) const {
    std::int64_t start = 0;
    const bool on_gpu = session_.device().is_cuda();
    const SessionStats first = session_.stats();
    for (int round = 1;; ++round) {
      const std::int64_t replays = session_.stats().graph_runs;
      call();
      call_with(log);
      if (!on_gpu) return false;
      // The first calls may compile.
      if (round == 1) start = RunLog::now();
      const SessionStats stats = session_.stats();
      const bool both_replay = stats.graph_runs == replays + 2;
      const bool expects_graph = !both_replay && (stats.graphs_held > 0 || stats.graph_runs > first.graph_runs);
      if (round >= kLeastWarmUpRounds && RunLog::now() - start >= (expects_graph ? kLongestWarmUp : kGpuWarmUp)) {
        return both_replay;
      }
    }
  }

 private:
  const Session& session_;
  std::vector<NamedTensor> inputs_;
  std::vector<OutputRequest> outputs_;
};

}  // namespace

Profile profile(const Model& model, const std::vector<std::vector<NamedTensor>>& cases, const ProfileOptions& options) {
  if (cases.empty()) fail(ErrorKind::kInvalidArgument, "there are no inputs to profile the model on");
  if (options.runs < 0 || options.runs > kMostRuns) {
    fail(ErrorKind::kInvalidArgument, "the number of runs is {}, but must be from 1 to {}", options.runs, kMostRuns);
  }
  const Session session(model, options.session);
  const bool on_gpu = session.device().is_cuda();
  Profile result;
  result.model = model.parsed().storage.path().value_or("").string();
  result.environment = describe_environment(session, options.session);
  Recorder recorder(result, on_gpu ? cuda::peaks_of(session.device().index) : cuda::Peaks{});

  bool all_replay = true;
  for (const std::vector<NamedTensor>& inputs : cases) {
    const Caller caller(session, inputs, options.without_copies);
    const std::int64_t plans = session.stats().plans;
    RunLog log;
    all_replay = caller.warm_up(log) && all_replay;
    if (session.stats().plans != plans) recorder.forget_plans();
    const std::int64_t start = RunLog::now();
    const auto wants_more = [&](std::int64_t runs) {
      if (options.runs > 0) return runs < options.runs;
      return runs < kLeastRuns || (runs < kUsualMostRuns && RunLog::now() - start < kSecond);
    };
    ProgressLine progress("Profiling");
    for (std::int64_t runs = 0; wants_more(runs); ++runs) {
      progress.advance_to(static_cast<double>(runs) /
                          static_cast<double>(options.runs > 0 ? options.runs : kUsualMostRuns));
      // The device has stood idle while the last run was written down, so the first call is not timed.
      caller.call();
      result.unprofiled_us.push_back(static_cast<double>(caller.call()) / 1e3);
      const std::int64_t end = caller.call_with(log);
      recorder.add_run(log, end, caller.shapes());
    }
  }
  if (on_gpu && !all_replay) result.notes.emplace_back("The kernels were launched one by one, not as a CUDA graph.");
  if (on_gpu && options.without_copies) result.notes.emplace_back("The inputs and outputs stayed on the GPU.");
  return result;
}

}  // namespace steppe
