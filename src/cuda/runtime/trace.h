#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/runtime/loaded_plan.h"
#include "cuda/runtime/stream.h"
#include "plan/run_log.h"

namespace steppe::cuda {

/// When each launch of a run started and ended, by the GPU's clock. For profiles and $STEPPE_TRACE. The stamps are
/// fetched and cleared after the run, so that it pays only for making them.
class Trace {
 public:
  Trace(const LoadedPlan& loaded, Stream& stream);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace() { keep({}, ""); }

  void begin_run();
  /// For the `Control::stamps` of the next launch. Each launch has its own, and a graph keeps those it was recorded
  /// with.
  std::uint64_t* stamps_for(const step::Launch& step, const Frame& frame);
  /// The run replayed these. `symbols` is as in `RunLog::Launch`.
  void note_replay(const std::vector<KernelCall>& calls, int symbols);

  // After a run, one of these:

  /// Gives the log the launches that ran, by the host's clock. The phases of a kernel become one launch.
  void fill(RunLog& log);
  /// A line for each of `calls`, under a line of headings, with tabs between the columns.
  std::string table(const std::vector<KernelCall>& calls, Frame& frame);

  /// Of each series of runs with one `key`, the file gets the last one's `text`.
  void keep(const std::vector<std::int64_t>& key, std::string text);

 private:
  struct Stamps {
    std::uint64_t start = 0;
    std::uint64_t end = 0;
  };
  struct Entry {
    std::size_t slot = 0;
    int kernel = 0;
    int phase = 0;
    int symbols = 0;
  };

  std::uint64_t* slot_at(std::size_t slot) const;
  std::size_t slot_of(const KernelCall& call) const;
  void grow_to(std::size_t slots);
  void clear();
  void fetch();
  std::int64_t host_minus_gpu();

  const LoadedPlan& loaded_;
  Stream& stream_;
  Budget unlimited_{0};  ///< The stamps do not count against a session's limit.
  Arena on_device_;
  std::vector<Stamps> blank_;
  std::vector<Stamps> stamps_;
  bool is_clear_ = true;
  std::vector<Entry> entries_;
  Modules clock_;
  Memory reading_;
  std::vector<std::int64_t> kept_key_;
  std::string kept_;
};

}  // namespace steppe::cuda
