// What one run did, and when. Back ends write to the log of the calling thread, which only a profile gives it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace steppe {

struct Plan;

/// What the host is doing.
enum class Activity : std::uint8_t { kPreparing, kUploading, kLaunching, kDownloading, kWaiting, kFinishing };

/// Times are nanoseconds of `RunLog::now`.
struct RunLog {
  /// The activity lasts until the next mark.
  struct Mark {
    Activity activity = Activity::kPreparing;
    std::int64_t time = 0;
    std::size_t bytes = 0;  ///< Of a copy that it queues for the GPU.
  };
  struct Launch {
    int kernel = 0;
    int symbols = 0;  ///< In `RunLog::symbols`.
    std::int64_t start = 0;
    std::int64_t end = 0;
  };
  struct KernelName {
    std::string kind;
    std::string detail;
  };

  static std::int64_t now() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
  }
  /// This thread's log, or null.
  static RunLog*& current() {
    static thread_local RunLog* log = nullptr;
    return log;
  }
  /// Notes that this thread starts on `activity`, and returns what it was doing.
  static Activity note(Activity activity, std::size_t bytes = 0) {
    RunLog* log = current();
    if (log == nullptr) return activity;
    const Activity before = log->marks.back().activity;
    log->marks.push_back({activity, now(), bytes});
    return before;
  }

  /// Drops the launches so far: a call that misses a guard starts again with another plan.
  void begin(const Plan& running, std::function<KernelName(int)> names) {
    plan = &running;
    name_of = std::move(names);
    launches.clear();
    symbols.clear();
  }

  /// Returns the place of `values` in `symbols`.
  int note_symbols(const std::vector<std::int64_t>& values) {
    if (symbols.empty() || symbols.back() != values) symbols.push_back(values);
    return static_cast<int>(symbols.size()) - 1;
  }

  std::vector<Mark> marks;  ///< Never empty during a run.
  std::vector<Launch> launches;
  /// The values of the plan's symbols, each time that they changed.
  std::vector<std::vector<std::int64_t>> symbols;
  const Plan* plan = nullptr;
  std::function<KernelName(int kernel)> name_of;
  /// If set, it fills `launches`. It is called after the run, so that fetching a GPU's stamps is no part of that.
  std::function<void()> collect;
};

/// Notes an activity for as long as it lives.
class ActivityScope {
 public:
  explicit ActivityScope(Activity activity, std::size_t bytes = 0) : outer_(RunLog::note(activity, bytes)) {}
  ActivityScope(const ActivityScope&) = delete;
  ActivityScope& operator=(const ActivityScope&) = delete;
  ~ActivityScope() { RunLog::note(outer_); }

 private:
  Activity outer_;
};

}  // namespace steppe
