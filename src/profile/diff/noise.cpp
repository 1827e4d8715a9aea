#include "profile/diff/noise.h"

#include <algorithm>
#include <cmath>

namespace steppe::profiling {
namespace {

/// The standard deviation of a normal distribution, in median absolute deviations.
constexpr double kDeviationsPerMad = 1.48;

double robust_deviation(const std::vector<double>& values) {
  const double middle = median(values);
  std::vector<double> distances;
  for (const double value : values) distances.push_back(std::abs(value - middle));
  return kDeviationsPerMad * median(distances);
}

double error_of_median(const Samples& samples) {
  // With one or two runs the spread is unknown, and a few percent is usual.
  constexpr double kUsualSpread = 0.03;
  const double deviation = std::max(robust_deviation(samples), samples.size() < 3 ? kUsualSpread * median(samples) : 0);
  return 1.25 * deviation / std::sqrt(static_cast<double>(samples.size()));
}

/// A busy machine only ever adds time, so the fastest runs are the truest.
double quiet_time(const Samples& samples) { return quantile(samples, 0.1); }

/// From a side's fast runs to its slow ones, as a fraction of its median.
double swing(const Change& change) {
  double total = 0;
  for (const Samples& samples : change.samples)
    total += (quantile(samples, 0.9) - quantile(samples, 0.1)) / std::max(median(samples), 1e-3);
  return total / 2;
}

double log_ratio(const Change& change) {
  return std::log(std::max(change.after(), 1e-3) / std::max(change.before(), 1e-3));
}

std::vector<double> log_ratios(const std::vector<Change>& changes) {
  std::vector<double> ratios;
  for (const Change& change : changes) {
    const double before = quiet_time(change.samples[0]);
    const double after = quiet_time(change.samples[1]);
    if (before > 0 && after > 0) ratios.push_back(std::log(after / before));
  }
  return ratios;
}

}  // namespace

void Change::add(int side, const Samples& more) {
  samples[side].resize(more.size());
  for (std::size_t i = 0; i < more.size(); ++i) samples[side][i] += more[i];
}

void Change::add(const Change& other) {
  for (int side = 0; side < 2; ++side) add(side, other.samples[side]);
}

double standard_error(const Change& change) {
  return std::hypot(error_of_median(change.samples[0]), error_of_median(change.samples[1]));
}

bool stands_out(const Change& change, double least, double drift) {
  constexpr double kErrors = 4;
  Change fair = change;
  for (double& sample : fair.samples[0]) sample *= drift;
  const Samples& slow = fair.samples[fair.delta() > 0 ? 1 : 0];
  const Samples& fast = fair.samples[fair.delta() > 0 ? 0 : 1];
  // Runs twice as slow as the other side's slowest need no estimate of their own spread.
  const bool far_apart = fast.size() >= 3 && quiet_time(slow) > 2 * quantile(fast, 0.9);
  return (far_apart || std::abs(fair.delta()) > kErrors * standard_error(fair)) &&
         median(slow) > (1 + least) * median(fast) && quiet_time(slow) > (1 + least) * quiet_time(fast) &&
         quantile(slow, 0.25) > quantile(fast, 0.75);
}

Change pace_of(const std::vector<Change>& peers) {
  std::vector<double> usual;
  for (const Change& peer : peers) usual.push_back(peer.before());
  Change pace;
  std::vector<double> ratios(peers.size());
  for (int side = 0; side < 2; ++side) {
    for (std::size_t run = 0; run < peers[0].samples[side].size(); ++run) {
      for (std::size_t i = 0; i < peers.size(); ++i) ratios[i] = peers[i].samples[side][run] / usual[i];
      const double ratio = median(ratios);
      pace.samples[side].push_back(ratio > 0 ? ratio : 1);
    }
  }
  return pace;
}

Change at_even_pace(Change change, const Change& pace) {
  for (int side = 0; side < 2; ++side) {
    for (std::size_t run = 0; run < change.samples[side].size(); ++run)
      change.samples[side][run] /= pace.samples[side][run];
  }
  return change;
}

Crowd::Crowd(const std::vector<Change>& peers) {
  constexpr double kLeastSwing = 0.15;
  std::vector<double> swings;
  for (const Change& peer : peers) {
    members_.push_back({log_ratio(peer), swing(peer)});
    swings.push_back(members_.back().swing);
  }
  if (median(swings) < kLeastSwing) members_.clear();
}

bool Crowd::explains(const Change& change) const {
  constexpr double kMostMoved = 1;
  constexpr int kLeastMembers = 4;
  const double moved = log_ratio(change);
  // Nodes that swing much more feel the machine more, and say nothing of this one.
  const double most_swing = 1.5 * swing(change);
  const auto moved_alike = [&](const Member& member) {
    return member.moved * moved > moved * moved / 2 && member.swing < most_swing;
  };
  return std::abs(moved) <= kMostMoved && std::ranges::count_if(members_, moved_alike) >= kLeastMembers;
}

Drift estimate_drift(const std::vector<Change>& parts, const std::vector<Change>& nodes) {
  // A larger shift is the machine's only if the parts agree on it closely. Otherwise each is worth listing.
  constexpr double kUsualDrift = 0.3;
  constexpr double kAgreement = 0.15;
  constexpr double kMostScatter = 0.05;
  Drift drift;
  const std::vector<double> ratios = log_ratios(parts);
  const double size = std::abs(median(ratios));
  std::vector<double> errors;
  for (const Change& change : parts)
    errors.push_back(standard_error(change) / std::max(change.before(), change.after()));
  const bool agree = ratios.size() >= 4 && robust_deviation(ratios) < kAgreement * size + 2 * median(errors);
  if (ratios.size() >= 3 && (size < kUsualDrift || agree)) drift.factor = std::exp(median(ratios));
  const std::vector<double> node_ratios = log_ratios(nodes);
  if (node_ratios.size() >= 5) drift.scatter = std::min(robust_deviation(node_ratios), kMostScatter);
  // A load does not slow every node equally.
  drift.scatter = std::max(drift.scatter, std::abs(std::log(drift.factor)) / 6);
  return drift;
}

}  // namespace steppe::profiling
