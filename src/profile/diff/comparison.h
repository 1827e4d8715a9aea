// All that a diff has worked out, for the code that prints it.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "profile/diff/match.h"
#include "profile/diff/noise.h"
#include "steppe/diff.h"

namespace steppe {

struct Diff::State {
  /// A match and its times.
  struct Entry : profiling::Match {
    profiling::Change change;
    std::string op_type;
    bool is_cause = false;
  };

  std::vector<std::string> nodes_of(const Entry& entry) const;
  std::vector<std::string> types_of(const Entry& entry) const;

  std::array<Profile, 2> profiles;
  std::vector<profiling::Summary> summaries;  ///< These point into `profiles`.
  std::vector<Entry> entries;
  std::map<std::string, profiling::Change> operators;
  profiling::Change wall;
  double matched_share = 1;  ///< Of the node time of both profiles.

  Verdict verdict = Verdict::kSame;
  double change_percent = 0;
  bool rests_on_causes = false;  ///< The whole run's change is within the noise, but that of some nodes is not.
  bool needs_more_runs = false;
  std::vector<Cause> causes;
  std::vector<std::string> notes;
};

}  // namespace steppe
