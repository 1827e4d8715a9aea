// Profiling a model in Steppe. profile.h reports on the result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "steppe/profile.h"
#include "steppe/session.h"

namespace steppe {

struct ProfileOptions {
  SessionOptions session;
  /// The calls to record for each set of inputs. With 0, as many as fit in a second: from 5 to 50.
  std::int64_t runs = 0;
  /// On a GPU: the inputs are there beforehand, and the outputs stay there.
  bool without_copies = false;
};

/// Loads the model and, for each set of inputs in turn, warms it up and records steady calls: on a GPU, the replays of
/// its CUDA graph. Calls with the profiler off alternate with those, and show what it costs. `Profile::model` is the
/// model's path, if it has one.
STEPPE_API Profile profile(const Model& model, const std::vector<std::vector<NamedTensor>>& cases,
                           const ProfileOptions& options = {});

/// Records a program's own calls of a session, as they come. The first, and each that makes a plan, is marked as
/// warm-up.
class STEPPE_API SessionProfiler {
 public:
  /// `session` was made from `model` and `options`, and outlives the profiler. Recording stops after the run that
  /// brings the spans and launches to `most_events`.
  SessionProfiler(const Model& model, const Session& session, const SessionOptions& options, std::size_t most_events);
  SessionProfiler(const SessionProfiler&) = delete;
  SessionProfiler& operator=(const SessionProfiler&) = delete;
  ~SessionProfiler();

  /// Calls `call`, which runs the session once on `inputs`. A call that fails is left out. Several threads may use
  /// this, and their calls then take turns. Until `finish`, every run of the session must go through here.
  void record(const std::vector<NamedTensor>& inputs, const std::function<void()>& call);
  /// Stops recording, and hands over the profile. It has no runs if none was recorded, or if it was taken before.
  Profile finish();

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace steppe
