// Finds the causes of a change, and the verdict.
#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/text.h"
#include "profile/diff/comparison.h"
#include "profile/report/findings.h"
#include "profile/summary/anonymize.h"
#include "profile/summary/operators.h"
#include "profile/summary/words.h"

namespace steppe {
namespace profiling {
namespace {

using State = Diff::State;
using Entry = State::Entry;

// The least changes that count, as fractions. Two processes that run one model on one machine differ by up to these.
constexpr double kLeastOfNode = 0.12;
constexpr double kLeastOfWall = 0.05;
/// Steppe's times come from the GPU's own clock, which the host's load does not touch.
constexpr double kLeastOfGpuWall = 0.02;
/// A cause must also be this share of a whole run.
constexpr double kLeastShare = 0.005;
/// Convolutions and matrix products are bound by arithmetic, and so vary less between processes than the rest.
constexpr double kLeastMatrixShare = 0.002;
/// Against the other nodes of its operator in the same runs, and over at least so many runs.
constexpr double kLeastAtEvenPace = 0.18;
constexpr std::size_t kLeastPacedRuns = 8;
/// A clock of whole microseconds cannot show less.
constexpr double kLeastUs = 2;

/// Of the shapes that both profiles ran, those with the most runs.
std::optional<std::string> shared_shapes(const std::array<Profile, 2>& profiles) {
  std::map<std::string, std::array<int, 2>> counts;
  for (int side = 0; side < 2; ++side) {
    for (const ProfileRun& run : profiles[side].runs) counts[run.shapes][side] += run.warm_up ? 0 : 1;
  }
  const auto fewer = [](const auto& entry) { return std::min(entry.second[0], entry.second[1]); };
  const auto best = std::ranges::max_element(counts, {}, fewer);
  if (best == counts.end() || fewer(*best) < 2) return {};
  return best->first;
}

bool uses_gpu(const Profile& profile) { return std::ranges::any_of(profile.kernels, &ProfileKernel::on_gpu); }

std::string describe_ratio(const Change& change) {
  const double low = std::min(change.before(), change.after());
  const double high = std::max(change.before(), change.after());
  const char* way = change.delta() > 0 ? "slower" : "faster";
  if (low <= 0) return way;
  if (high >= 2 * low) return fmt::format("{:.{}f} times {}", high / low, high < 10 * low ? 1 : 0, way);
  return fmt::format("{} {}", format_share(high - low, change.before()), way);
}

class Comparer {
 public:
  explicit Comparer(State& state) : state_(state) {}

  void compare() {
    measure();
    find_node_causes();
    find_operator_causes();
    find_overhead_causes();
    find_stall_cause();
    std::ranges::stable_sort(state_.causes, std::greater(),
                             [](const Cause& cause) { return std::abs(cause.delta_ms()); });
    judge();
    note_differences();
  }

 private:
  const Summary& summary(int side) const { return state_.summaries[side]; }
  const Profile& profile(int side) const { return state_.profiles[side]; }
  const ProfileKernel& leader(const Entry& entry, int side) const {
    return profile(side).kernels[entry.sides[side][0]];
  }
  const KernelCost& cost(const Entry& entry, int side) const { return summary(side).kernels[entry.sides[side][0]]; }
  static int later_side(const Entry& entry) { return entry.sides[1].empty() ? 0 : 1; }
  Change no_time() const { return {{Samples(summary(0).runs.size()), Samples(summary(1).runs.size())}}; }
  bool is_large(double us, double share = kLeastShare) const {
    return std::abs(us) >= std::max(kLeastUs, share * longer_wall_);
  }

  Change total(const Entry& entry, Samples KernelCost::*part) const {
    Change sum = no_time();
    for (int side = 0; side < 2; ++side) {
      for (const int k : entry.sides[side]) sum.add(side, summary(side).kernels[k].*part);
    }
    return sum;
  }

  void measure() {
    state_.wall = {{summary(0).walls, summary(1).walls}};
    longer_wall_ = std::max(state_.wall.before(), state_.wall.after());
    std::map<std::string, std::vector<Change>> peers;
    std::vector<Change> nodes;
    double paired_us = 0;
    double all_us = 0;
    for (Entry& entry : state_.entries) {
      entry.change = total(entry, &KernelCost::samples);
      // One kernel may take longer than the several that it replaces, and make that up in the gaps between them.
      if (entry.is_paired() && entry.sides[0].size() != entry.sides[1].size()) {
        entry.change.add(total(entry, &KernelCost::gaps));
        charged_gaps_.add(total(entry, &KernelCost::gaps));
      }
      const std::vector<std::string> types = state_.types_of(entry);
      const auto matrix = std::ranges::find_if(types, is_matrix_operator);
      entry.op_type = matrix != types.end() ? *matrix : operator_of(leader(entry, later_side(entry)));
      state_.operators[entry.op_type].add(entry.change);
      const double us = entry.change.before() + entry.change.after();
      all_us += us;
      paired_us += entry.is_paired() ? us : 0;
      if (!is_large(entry.change.before())) continue;
      nodes.push_back(entry.change);
      peers[entry.op_type].push_back(entry.change);
    }
    if (all_us > 0) state_.matched_share = paired_us / all_us;
    std::vector<Change> operators;
    for (const auto& [op_type, change] : state_.operators) {
      if (is_large(change.before())) operators.push_back(change);
    }
    const bool like_for_like = profile(0).engine == profile(1).engine && uses_gpu(profile(0)) == uses_gpu(profile(1));
    if (!like_for_like) return;
    drift_ = estimate_drift(operators, nodes);
    for (const auto& [op_type, changes] : peers) {
      if (changes.size() < 8) continue;
      crowd_by_operator_.emplace(op_type, Crowd(changes));
      drift_by_operator_[op_type] = estimate_drift(changes, changes);
      if (is_matrix_operator(op_type)) pace_by_operator_[op_type] = pace_of(changes);
    }
  }

  bool exceeds(const Change& change, const Drift& drift) const {
    // Time slices fall unevenly, so where the machine moved a whole run, a sliver of that proves nothing.
    constexpr double kLeastOfDrift = 0.02;
    if (std::abs(change.delta()) < kLeastOfDrift * std::abs(drift.factor - 1) * state_.wall.before()) return false;
    const bool same_way = (change.after() > drift.factor * change.before()) == (change.delta() > 0);
    return same_way && stands_out(change, kLeastOfNode) &&
           stands_out(change, std::max(kLeastOfNode, 3 * drift.scatter), drift.factor);
  }

  /// What is not bound by arithmetic may feel a load twice as much as the whole model does.
  Drift drift_of(const std::string& op_type) const {
    constexpr double kMostLoad = 0.3;
    if (is_matrix_operator(op_type)) return drift_;
    const double load = std::min(std::abs(std::log(drift_.factor)), kMostLoad);
    return {drift_.factor, std::max(drift_.scatter, (kLeastOfNode + load) / 3)};
  }

  bool is_real(const Change& change, const std::string& op_type = "") const {
    return is_large(change.delta()) && exceeds(change, drift_of(op_type));
  }

  /// The other nodes of its operator are the best measure of what the machine did to a node.
  bool is_real(const Entry& entry) const {
    if (!is_large(entry.change.delta(), is_matrix_operator(entry.op_type) ? kLeastMatrixShare : kLeastShare))
      return false;
    const auto peers = drift_by_operator_.find(entry.op_type);
    const bool has_peers = peers != drift_by_operator_.end() && peers->second.factor != 1;
    return exceeds(entry.change, drift_of(entry.op_type)) || (has_peers && exceeds(entry.change, peers->second)) ||
           leaves_its_peers(entry);
  }

  /// A load that comes and goes spreads a node's times, but spreads those of its peers in the same runs.
  bool leaves_its_peers(const Entry& entry) const {
    const auto pace = pace_by_operator_.find(entry.op_type);
    if (pace == pace_by_operator_.end() || !entry.is_paired()) return false;
    if (std::min(summary(0).runs.size(), summary(1).runs.size()) < kLeastPacedRuns) return false;
    const Change even = at_even_pace(entry.change, pace->second);
    if (std::abs(entry.change.delta()) < kLeastOfNode / 2 * entry.change.before()) return false;
    return even.delta() * entry.change.delta() > 0 && is_large(even.delta()) && stands_out(even, kLeastAtEvenPace);
  }

  bool moved_with_its_crowd(const Entry& entry) const {
    const auto crowd = crowd_by_operator_.find(entry.op_type);
    if (crowd == crowd_by_operator_.end() || !entry.is_paired()) return false;
    const ProfileKernel& before = leader(entry, 0);
    const ProfileKernel& after = leader(entry, 1);
    return before.on_gpu == after.on_gpu && before.detail == after.detail && crowd->second.explains(entry.change);
  }

  static Cause begin_cause(const Change& change) {
    Cause cause{.before_ms = change.before() / 1000, .after_ms = change.after() / 1000};
    cause.reason = fmt::format("It went from {} to {}.", format_time(change.before()), format_time(change.after()));
    return cause;
  }

  /// Says what is known of why a paired entry changed.
  void explain(const Entry& entry, Cause& cause) const {
    const ProfileKernel& before = leader(entry, 0);
    const ProfileKernel& after = leader(entry, 1);
    const int slow_side = entry.change.delta() > 0 ? 1 : 0;
    const bool same_engine = profile(0).engine == profile(1).engine;
    if (before.on_gpu != after.on_gpu && uses_gpu(profile(0)) && uses_gpu(profile(1))) {
      cause.title =
          describe_kernel(before.on_gpu ? before : after) + (after.on_gpu ? " moved to the GPU" : " left the GPU");
      cause.reason += after.on_gpu ? " It ran on the CPU before." : " It now runs on the CPU.";
      if (!after.on_gpu) cause.advice = kFallbackAdvice;
    } else if (has_slow_algorithm(summary(slow_side), entry.sides[slow_side][0])) {
      cause.reason += fmt::format(" That points to a slow cuDNN algorithm {}, as cudnn_conv_algo_search=DEFAULT picks.",
                                  slow_side == 1 ? "now" : "before");
      if (slow_side == 1) cause.advice = kAlgorithmAdvice;
    } else if (entry.sides[0].size() != entry.sides[1].size()) {
      cause.reason += fmt::format(" It is fused differently: {} became {}.",
                                  counted(std::ssize(entry.sides[0]), unit_of(profile(0).engine)),
                                  counted(std::ssize(entry.sides[1]), unit_of(profile(1).engine)));
    } else if (same_engine) {
      cause.reason += describe_difference(entry);
    }
    if (slow_side == 1 && cause.advice.empty()) {
      cause.advice =
          "To report it without sharing the model, cut the node out with `steppe extract MODEL --nodes NAME`.";
    }
  }

  std::string describe_difference(const Entry& entry) const {
    const auto shapes = [&](int side) {
      return cost(entry, side).shapes < 0 ? "" : profile(side).labels[cost(entry, side).shapes];
    };
    const auto changed = [](const char* what, const std::string& before, const std::string& after) {
      return fmt::format(" Its {} changed from {} to {}.", what, printable(before), printable(after));
    };
    if (std::abs(cost(entry, 0).calls - cost(entry, 1).calls) >= 0.5) {
      return fmt::format(" Its calls in a run went from {:.0f} to {:.0f}.", cost(entry, 0).calls, cost(entry, 1).calls);
    }
    if (leader(entry, 0).detail != leader(entry, 1).detail) {
      return changed("implementation", leader(entry, 0).detail, leader(entry, 1).detail);
    }
    if (shapes(0).empty() || shapes(1).empty()) return "";
    return shapes(0) == shapes(1) ? " Its shapes are the same." : changed("shapes", shapes(0), shapes(1));
  }

  Cause cause_of(const Entry& entry) const {
    Cause cause = begin_cause(entry.change);
    cause.nodes = state_.nodes_of(entry);
    cause.op_types = state_.types_of(entry);
    const int slow_side = entry.change.delta() > 0 ? 1 : 0;
    const ProfileKernel& slow = leader(entry, slow_side);
    const std::vector<int>& queue = cost(entry, slow_side).waited_for;
    const std::string outcome = entry.is_paired() ? describe_ratio(entry.change) : slow_side == 1 ? "new" : "gone";
    if (!queue.empty()) {
      std::vector<std::string> words;
      for (const int k : queue) words.push_back(describe_kernel(profile(slow_side).kernels[k]));
      cause.title = fmt::format("The wait for the work before {} is {}", describe_kernel(slow), outcome);
      cause.reason +=
          fmt::format(" That node only waits for the GPU. Queued since the previous wait: {}. This is inferred.",
                      join_words(words));
      if (slow_side == 1)
        cause.advice = "Profile both again with CUDA_LAUNCH_BLOCKING=1, which charges each node its own time.";
      cause.nodes = node_names(profile(slow_side), queue);
      cause.op_types = node_types(profile(slow_side), queue);
      cause.inferred = true;
    } else if (is_device_copy(slow.kind) || is_layout_change(slow.kind)) {
      cause.title = fmt::format(
          "{} are {}", is_device_copy(slow.kind) ? "Copies between the GPU and the CPU" : "Changes of layout", outcome);
      cause.reason +=
          fmt::format(" The engine inserted {} before and {} now.", entry.sides[0].size(), entry.sides[1].size());
    } else {
      cause.title = fmt::format("{} is {}", describe_kernel(slow), outcome);
      if (entry.is_paired()) explain(entry, cause);
      if (!entry.is_paired()) cause.reason += " Nothing in the other profile matches it.";
    }
    return cause;
  }

  void find_node_causes() {
    // trtexec's times of whole runs have nothing to set against another file's nodes.
    const auto has_nodes = [&](int side) {
      return std::ranges::any_of(profile(side).kernels,
                                 [](const ProfileKernel& kernel) { return !kernel.nodes.empty(); });
    };
    comparable_ = has_nodes(0) == has_nodes(1);
    if (!comparable_) return;
    int crowded = 0;
    int loaded = 0;
    for (Entry& entry : state_.entries) {
      const bool stands = is_real(entry);
      entry.is_cause = stands && !moved_with_its_crowd(entry);
      if (entry.is_cause) state_.causes.push_back(cause_of(entry));
      crowded += stands && !entry.is_cause ? 1 : 0;
      loaded += !stands && is_large(entry.change.delta()) && exceeds(entry.change, drift_) ? 1 : 0;
    }
    set_aside(crowded, "along with others of the same operator");
    set_aside(loaded, "somewhat more than the whole model");
  }

  void set_aside(int nodes, const char* how) {
    if (nodes == 0) return;
    state_.needs_more_runs = true;
    state_.notes.push_back(fmt::format(
        "{} changed {} while the machine was unsteady, as happens when another program takes cache or bandwidth. "
        "Profiles from a quiet machine would settle it.",
        counted(nodes, "node"), how));
  }

  /// Many nodes of one operator can together make a change that none of them shows alone.
  void find_operator_causes() {
    std::map<std::string, std::vector<Entry*>> rest;
    for (Entry& entry : state_.entries) {
      if (comparable_ && !entry.is_cause) rest[entry.op_type].push_back(&entry);
    }
    for (auto& [op_type, entries] : rest) {
      Change change;
      for (const Entry* entry : entries) change.add(entry->change);
      if (entries.size() < 2 || !is_large(change.delta() / 2) || !is_real(change, op_type)) continue;
      Cause cause = begin_cause(change);
      cause.title =
          fmt::format("{} {} nodes together are {}", entries.size(), printable(op_type), describe_ratio(change));
      cause.reason += " No single one of them stands out.";
      cause.op_types = {op_type};
      std::ranges::stable_sort(entries, std::greater(),
                               [&](const Entry* entry) { return entry->change.delta() * change.delta(); });
      std::vector<std::string> nodes;
      for (Entry* entry : entries) {
        std::ranges::move(state_.nodes_of(*entry), std::back_inserter(nodes));
        entry->is_cause = true;
      }
      append_new(cause.nodes, nodes);
      state_.causes.push_back(std::move(cause));
    }
  }

  void find_overhead_causes() {
    // Engines divide this time in different ways, so between two engines only its sum compares.
    const bool same_engine = profile(0).engine == profile(1).engine;
    std::map<std::string, Change> parts;
    for (int side = 0; side < 2; ++side) {
      for (const Overhead& overhead : summary(side).overheads) {
        Samples samples = overhead.samples;
        if (overhead.label == summary(side).gap_label)
          std::ranges::transform(samples, charged_gaps_.samples.at(side), samples.begin(), std::minus());
        parts.try_emplace(same_engine ? overhead.label : "", no_time()).first->second.add(side, samples);
      }
    }
    for (const auto& [label, change] : parts) {
      if (!is_large(change.delta() / 4) || !is_real(change)) continue;
      Cause cause = begin_cause(change);
      cause.title = fmt::format("Time outside the nodes {}{}", change.delta() > 0 ? "grew" : "shrank",
                                label.empty() ? "" : ": " + printable(label));
      cause.reason += " No node is charged for it.";
      state_.causes.push_back(std::move(cause));
    }
  }

  void find_stall_cause() {
    const Change change{{Samples{summary(0).stall_us_per_run()}, Samples{summary(1).stall_us_per_run()}}};
    // One slow run may be chance.
    if (summary(change.delta() > 0 ? 1 : 0).stalls.size() < 2 || !is_large(change.delta()) || !stands_out(change, 0.5))
      return;
    Cause cause = begin_cause(change);
    cause.title = fmt::format("Stalls on a change of shape {}", change.delta() > 0 ? "grew" : "shrank");
    cause.reason += " That is their cost shared among all runs.";
    const int side = change.delta() > 0 ? 1 : 0;
    for (const Finding& finding : find_findings(summary(side))) {
      if (std::string_view(finding.kind) != "shape_stall") continue;
      cause.nodes = node_names(profile(side), finding.kernels);
      cause.op_types = node_types(profile(side), finding.kernels);
      if (side == 1) cause.advice = finding.advice;
    }
    state_.causes.push_back(std::move(cause));
    for (int i = 0; i < 2; ++i) {
      state_.wall.add(i, Samples(summary(i).runs.size(), change.samples[i][0]));
    }
  }

  void judge() {
    const auto on_own_clock = [&](int side) {
      return profile(side).engine != Engine::kOnnxRuntime && uses_gpu(profile(side));
    };
    const double least = on_own_clock(0) && on_own_clock(1) ? kLeastOfGpuWall : kLeastOfWall;
    const Change& wall = state_.wall;
    double net_us = 0;
    double gross_us = 0;
    for (const Cause& cause : state_.causes) {
      net_us += 1000 * cause.delta_ms();
      gross_us += 1000 * std::abs(cause.delta_ms());
    }
    const bool wall_moved = std::abs(wall.delta()) >= kLeastUs && stands_out(wall, least);
    state_.rests_on_causes = !wall_moved && is_large(net_us, kLeastMatrixShare) && std::abs(net_us) > gross_us / 2;
    const double change_us = wall_moved ? wall.delta() : state_.rests_on_causes ? net_us : 0;
    state_.verdict = change_us > 0 ? Verdict::kSlower : change_us < 0 ? Verdict::kFaster : Verdict::kSame;
    state_.change_percent = 100 * change_us / std::max(wall.before(), 1e-3);
    if (wall_moved && comparable_ && std::abs(wall.delta() - net_us) > std::abs(wall.delta()) / 2) {
      state_.notes.push_back(fmt::format(
          "{} of the change is spread over the whole model. That points at the machine (its load, clocks or "
          "threads) or at a setting, and not at one operator.",
          format_change(wall.delta() - net_us)));
    }
    if (!wall_moved) ask_for_runs(least);
  }

  void ask_for_runs(double least) {
    const Change& wall = state_.wall;
    const auto fewest = static_cast<double>(std::min(wall.samples[0].size(), wall.samples[1].size()));
    const double hidden = std::max(2 * standard_error(wall), std::abs(wall.delta())) / std::max(wall.before(), 1e-3);
    if (fewest >= 3 && hidden <= least) return;
    state_.needs_more_runs = true;
    if (fewest < 3) {
      state_.notes.emplace_back("With fewer than three runs on a side the noise is a guess. More runs are needed.");
      return;
    }
    const auto range = [&](int side) {
      return fmt::format("{} to {}", format_time(std::ranges::min(wall.samples[side])),
                         format_time(std::ranges::max(wall.samples[side])));
    };
    const double wanted = std::clamp(fewest * std::pow(hidden / least, 2), 2 * fewest, std::max(200.0, 2 * fewest));
    state_.notes.push_back(
        fmt::format("The runs vary ({} before, {} after), which could hide a change of {}. More runs would settle it: "
                    "about {:.0f} on each side, on a quiet machine.",
                    range(0), range(1), format_share(hidden, 1), 10 * std::ceil(wanted / 10)));
  }

  void note_differences() {
    std::vector<std::string> changed;
    for (const auto& [key, before] : profile(0).environment) {
      const auto after = profile(1).environment.find(key);
      if (profile(0).engine != profile(1).engine || after == profile(1).environment.end() || after->second == before)
        continue;
      changed.push_back(printable(fmt::format("{} from {} to {}", key, before, after->second)));
    }
    if (!changed.empty()) state_.notes.push_back("The environment changed: " + join_words(changed, 10) + ".");
    const auto shapes = [&](int side) { return printable(profile(side).runs[summary(side).runs[0]].shapes); };
    if (profile(0).engine == profile(1).engine && shapes(0) != shapes(1) && !shapes(0).empty() && !shapes(1).empty()) {
      state_.notes.push_back(fmt::format("The inputs seem to differ: {} before, {} after.", shapes(0), shapes(1)));
    }
    if (state_.matched_share < 0.5) {
      state_.notes.emplace_back("Most of the node time has no counterpart. Are these profiles of the same model?");
    }
    for (int side = 0; side < 2; ++side) {
      for (const std::string& note : summary(side).notes) {
        const bool shared = std::ranges::count(summary(1 - side).notes, note) > 0;
        if (shared && side == 1) continue;
        state_.notes.push_back((shared ? "" : side == 0 ? "Before: " : "After: ") + printable(note));
      }
    }
  }

  State& state_;
  Change charged_gaps_ = no_time();  ///< Those that count towards their kernels.
  Drift drift_;
  std::map<std::string, Crowd> crowd_by_operator_;
  std::map<std::string, Drift> drift_by_operator_;
  std::map<std::string, Change> pace_by_operator_;
  double longer_wall_ = 0;
  bool comparable_ = true;
};

}  // namespace
}  // namespace profiling

std::vector<std::string> Diff::State::nodes_of(const Entry& entry) const {
  std::vector<std::string> names = profiling::node_names(profiles[1], entry.sides[1]);
  profiling::append_new(names, profiling::node_names(profiles[0], entry.sides[0]));
  return names;
}

std::vector<std::string> Diff::State::types_of(const Entry& entry) const {
  std::vector<std::string> types = profiling::node_types(profiles[1], entry.sides[1]);
  profiling::append_new(types, profiling::node_types(profiles[0], entry.sides[0]));
  return types;
}

Diff::Diff(Profile before, Profile after, const DiffOptions& options) {
  const auto state = std::make_shared<State>();
  state->profiles = {std::move(before), std::move(after)};
  const std::optional<std::string> shapes = profiling::shared_shapes(state->profiles);
  for (const Profile& side : state->profiles) state->summaries.emplace_back(side, shapes);
  for (profiling::Match& match : profiling::match_kernels(state->summaries[0], state->summaries[1])) {
    state->entries.push_back({std::move(match)});
  }
  if (options.anonymize) {
    profiling::Anonymizer anonymizer;
    for (Profile& side : state->profiles) side = anonymizer.anonymize(std::move(side));
  }
  profiling::Comparer(*state).compare();
  state_ = state;
}

Verdict Diff::verdict() const { return state_->verdict; }
double Diff::change_percent() const { return state_->change_percent; }
const std::vector<Cause>& Diff::causes() const { return state_->causes; }
bool Diff::needs_more_runs() const { return state_->needs_more_runs; }

}  // namespace steppe
