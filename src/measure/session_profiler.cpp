#include <fmt/format.h>

#include <mutex>
#include <utility>

#include "base/interrupt.h"
#include "base/text.h"
#include "measure/description.h"
#include "measure/recorder.h"
#include "steppe/measure.h"

namespace steppe {

class SessionProfiler::State {
 public:
  State(const Model& model, const Session& session, const SessionOptions& options, std::size_t most_events)
      : session_(session),
        most_events_(most_events),
        profile_(blank_profile(model, session, options)),
        recorder_(profile_, session.device()) {}

  void record(const std::vector<NamedTensor>& inputs, const std::function<void()>& call) {
    // A GPU's timestamps are fetched from the run's execution context after the run has given it back. So no other
    // run may start meanwhile.
    std::unique_lock lock = take_turn();
    if (has_ended_ || events_ >= most_events_) {
      ++unrecorded_runs_;
      lock.unlock();
      call();
      return;
    }
    RunLog log;
    const std::int64_t end = call_with_log(log, call);
    const SessionStats stats = session_.stats();
    const bool has_new_plan = std::exchange(plans_, stats.plans) != stats.plans;
    if (has_new_plan) recorder_.forget_plans();
    recorder_.add_run(log, end, describe_input_shapes(session_.info(), inputs));
    ProfileRun& run = profile_.runs.back();
    run.warm_up = has_new_plan;
    events_ += run.spans.size() + run.launches.size();
    has_replayed_ = stats.graph_runs > 0;
  }

  Profile finish() {
    const std::unique_lock lock = take_turn();
    if (std::exchange(has_ended_, true)) return {};
    if (session_.device().is_cuda() && !has_replayed_) profile_.notes.emplace_back(kNoGraphNote);
    if (unrecorded_runs_ > 0) {
      profile_.notes.push_back(fmt::format("The profile was full after {}, and leaves out the next {}.",
                                           counted(std::ssize(profile_.runs), "run"), unrecorded_runs_));
    }
    return std::move(profile_);
  }

 private:
  std::unique_lock<std::mutex> take_turn() {
    std::unique_lock lock(mutex_, std::defer_lock);
    sleep_until([&] { return lock.try_lock(); });
    return lock;
  }

  const Session& session_;
  const std::size_t most_events_;
  std::mutex mutex_;
  Profile profile_;
  Recorder recorder_;
  std::int64_t plans_ = -1;  ///< The session's count after the last run. The first run thus counts as warm-up too.
  std::size_t events_ = 0;
  std::int64_t unrecorded_runs_ = 0;
  bool has_replayed_ = false;
  bool has_ended_ = false;
};

SessionProfiler::SessionProfiler(const Model& model, const Session& session, const SessionOptions& options,
                                 std::size_t most_events)
    : state_(std::make_unique<State>(model, session, options, most_events)) {}

SessionProfiler::~SessionProfiler() = default;

void SessionProfiler::record(const std::vector<NamedTensor>& inputs, const std::function<void()>& call) {
  state_->record(inputs, call);
}

Profile SessionProfiler::finish() { return state_->finish(); }

}  // namespace steppe
