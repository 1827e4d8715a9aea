#include "steppe/measure.h"

#include "base/fail.h"
#include "measure/description.h"
#include "measure/recorder.h"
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

/// The calls of a session on one set of inputs.
class Caller {
 public:
  Caller(const Session& session, std::vector<NamedTensor> inputs, bool without_copies)
      : session_(session), inputs_(std::move(inputs)) {
    if (!without_copies || !session.device().is_cuda()) return;
    for (NamedTensor& input : inputs_) input.tensor = copy_to(input.tensor, session.device());
    for (const ValueInfo& output : session.info().outputs) outputs_.push_back({output.name, session.device(), {}});
  }

  std::string shapes() const { return describe_input_shapes(session_.info(), inputs_); }

  /// Returns the nanoseconds that it took.
  std::int64_t call() const {
    const std::int64_t start = RunLog::now();
    const std::vector<Tensor> results = outputs_.empty() ? session_.run(inputs_) : session_.run(inputs_, outputs_);
    return RunLog::now() - start;
  }

  /// Returns when it ended.
  std::int64_t call_with(RunLog& log) const {
    std::vector<Tensor> results;
    return call_with_log(log,
                         [&] { results = outputs_.empty() ? session_.run(inputs_) : session_.run(inputs_, outputs_); });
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
  Profile result = blank_profile(model, session, options.session);
  Recorder recorder(result, session.device());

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
  if (on_gpu && !all_replay) result.notes.emplace_back(kNoGraphNote);
  if (on_gpu && options.without_copies) result.notes.emplace_back("The inputs and outputs stayed on the GPU.");
  return result;
}

}  // namespace steppe
