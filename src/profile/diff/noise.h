// Telling a change from noise, with a handful of runs on each side.
#pragma once

#include <array>

#include "profile/summary/summary.h"

namespace steppe::profiling {

/// One quantity's times in the runs before and after.
struct Change {
  std::array<Samples, 2> samples;

  double before() const { return median(samples[0]); }
  double after() const { return median(samples[1]); }
  double delta() const { return after() - before(); }
  void add(const Change& other);
  void add(int side, const Samples& more);
};

/// The uncertainty of `delta()`, from the spread between runs.
double standard_error(const Change& change);

/// Whether the times after differ from `drift` times those before, by more than the noise and by at least the fraction
/// `least` of the smaller.
bool stands_out(const Change& change, double least, double drift = 1);

/// How long each run took over the typical one of `peers`, against that peer's median before. All must have taken time.
Change pace_of(const std::vector<Change>& peers);
/// The times as they would have been had every run gone at a pace of 1.
Change at_even_pace(Change change, const Change& pace);

/// The costly nodes of one operator. Another program that takes cache or bandwidth slows some of them for minutes and
/// leaves the others be, which no common factor takes out.
class Crowd {
 public:
  explicit Crowd(const std::vector<Change>& peers);
  /// Whether the machine was unsteady, and several of the peers moved much as `change` did.
  bool explains(const Change& change) const;

 private:
  struct Member {
    double moved = 0;  ///< The logarithm of its ratio.
    double swing = 0;
  };

  /// None on a steady machine.
  std::vector<Member> members_;
};

/// How the machine itself differed between two profiles. The spread between one process's runs does not show this.
struct Drift {
  double factor = 1;   ///< By which the times of the parts moved alike.
  double scatter = 0;  ///< How far a typical node strays from that, as a fraction.
};

/// The factor is that of the median of `parts`, and the scatter that of `nodes`.
Drift estimate_drift(const std::vector<Change>& parts, const std::vector<Change>& nodes);

}  // namespace steppe::profiling
