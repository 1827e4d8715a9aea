#include "profile/summary/summary.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "base/fail.h"
#include "base/spelling.h"
#include "base/text.h"
#include "profile/summary/operators.h"
#include "profile/summary/words.h"

namespace steppe::profiling {
namespace {

using RunsByShapes = std::map<std::string, std::vector<int>>;

double median_wall(const Profile& profile, const std::vector<int>& runs) {
  Samples walls;
  for (const int run : runs) walls.push_back(profile.runs[run].wall_us);
  return median(walls);
}

std::vector<Stall> find_stalls(const Profile& profile) {
  // Without a repeat of the same shapes to compare with, a larger input could explain a good deal.
  constexpr double kAgainstSameShapes = 1.5;
  constexpr double kAgainstOtherShapes = 8;
  const std::vector<ProfileRun>& runs = profile.runs;
  RunsByShapes repeats;
  for (int i = 1; i < runs.size(); ++i) {
    if (!runs[i].warm_up && runs[i].shapes == runs[i - 1].shapes) repeats[runs[i].shapes].push_back(i);
  }
  if (repeats.empty()) return {};
  std::map<std::string, double> usual;
  double slowest = 0;
  for (const auto& [shapes, some] : repeats) slowest = std::max(slowest, usual[shapes] = median_wall(profile, some));

  std::vector<Stall> stalls;
  std::set<std::string> seen{runs[0].shapes};
  for (int i = 1; i < runs.size(); ++i) {
    const bool seen_before = !seen.insert(runs[i].shapes).second;
    if (runs[i].warm_up || runs[i].shapes == runs[i - 1].shapes) continue;
    const bool repeated = usual.contains(runs[i].shapes);
    const double expected = repeated ? usual[runs[i].shapes] : slowest;
    if (runs[i].wall_us > expected * (repeated ? kAgainstSameShapes : kAgainstOtherShapes)) {
      stalls.push_back({i, runs[i].wall_us - expected, seen_before});
    }
  }
  return stalls;
}

void choose_runs(Summary& summary, const std::optional<std::string>& wanted_shapes) {
  const Profile& profile = *summary.profile;
  std::vector<bool> stalled(profile.runs.size());
  for (const Stall& stall : summary.stalls) stalled[stall.run] = true;
  const bool only_warm_up = std::ranges::all_of(profile.runs, &ProfileRun::warm_up);
  RunsByShapes by_shapes;
  for (int i = 0; i < profile.runs.size(); ++i) {
    if (stalled[i] || (profile.runs[i].warm_up && !only_warm_up)) continue;
    summary.runs.push_back(i);
    by_shapes[profile.runs[i].shapes].push_back(i);
  }
  if (only_warm_up || (profile.runs.size() == 1 && profile.engine == Engine::kOnnxRuntime)) {
    summary.notes.emplace_back("The figures include the warm-up, which is often far slower. Profile ten runs or more.");
  }
  if (by_shapes.size() == 1) {
    if (!profile.unprofiled_us.empty()) summary.unprofiled_us = median(profile.unprofiled_us);
    return;
  }

  auto chosen = wanted_shapes ? by_shapes.find(*wanted_shapes) : by_shapes.end();
  if (chosen == by_shapes.end()) {
    chosen = std::ranges::max_element(by_shapes, {}, [](const auto& entry) { return entry.second.size(); });
    if (chosen->second.size() < 3) {
      summary.notes.push_back(fmt::format("The figures mix runs of {} input shapes.", by_shapes.size()));
      return;
    }
  }
  summary.runs = chosen->second;
  std::vector<std::string> others;
  for (const auto& [shapes, runs] : by_shapes) {
    if (shapes != chosen->first) others.push_back(format_time(median_wall(profile, runs)) + " at " + printable(shapes));
  }
  summary.notes.push_back(fmt::format("The figures are for inputs of {}. Other runs took {}.", printable(chosen->first),
                                      join_words(others, 6)));
}

void sample_overheads(Summary& summary) {
  const Profile& profile = *summary.profile;
  const std::size_t count = summary.runs.size();
  std::map<std::pair<SpanKind, int>, Samples> labelled;
  Samples uncovered = summary.walls;
  for (std::size_t i = 0; i < count; ++i) {
    for (const ProfileSpan& span : profile.runs[summary.runs[i]].spans) {
      uncovered[i] = std::max(0.0, uncovered[i] - (span.end_us - span.start_us));
      if (span.kind == SpanKind::kKernel || (span.kernel >= 0 && profile.engine != Engine::kSteppe)) continue;
      labelled.try_emplace({span.kind, span.label}, count).first->second[i] += span.end_us - span.start_us;
    }
  }
  constexpr Spelling<SpanKind> kUnlabelled[] = {
      {SpanKind::kKernel, ""}, {SpanKind::kCopy, "copies"}, {SpanKind::kWait, "waits"}, {SpanKind::kHost, "host"}};
  for (auto& [key, samples] : labelled) {
    const std::string label = key.second >= 0 ? profile.labels[key.second] : spell(kUnlabelled, key.first);
    summary.overheads.push_back({key.first, label, std::move(samples)});
  }
  const char* label = profile.engine == Engine::kOnnxRuntime ? "between the nodes" : "unexplained";
  summary.overheads.push_back({std::nullopt, label, std::move(uncovered)});
}

void sample_gaps(Summary& summary) {
  for (KernelCost& cost : summary.kernels) cost.gaps.resize(summary.runs.size());
  for (std::size_t i = 0; i < summary.runs.size(); ++i) {
    const std::vector<ProfileSpan>& spans = summary.profile->runs[summary.runs[i]].spans;
    for (std::size_t k = 2; k < spans.size(); ++k) {
      const ProfileSpan& gap = spans[k - 1];
      const bool is_between_kernels = spans[k - 2].kind == SpanKind::kKernel && spans[k].kind == SpanKind::kKernel;
      if (!is_between_kernels || gap.kind != SpanKind::kWait || gap.kernel >= 0 || gap.label < 0) continue;
      summary.kernels[spans[k].kernel].gaps[i] += gap.end_us - gap.start_us;
      summary.gap_label = summary.profile->labels[gap.label];
    }
  }
}

void average_typical_runs(Summary& summary) {
  std::vector<int> ranked(summary.runs.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::stable_sort(ranked, {}, [&](int i) { return summary.walls[i]; });
  const std::size_t dropped = ranked.size() / 3;
  const double weight = 1.0 / static_cast<double>(ranked.size() - 2 * dropped);
  for (std::size_t rank = dropped; rank + dropped < ranked.size(); ++rank) {
    const int i = ranked[rank];
    summary.typical_runs.push_back(summary.runs[i]);
    summary.wall_us += weight * summary.walls[i];
    for (Overhead& overhead : summary.overheads) overhead.us += weight * overhead.samples[i];
    for (KernelCost& cost : summary.kernels) cost.us += weight * cost.samples[i];
    for (const ProfileLaunch& launch : summary.profile->runs[summary.runs[i]].launches) {
      KernelCost& cost = summary.kernels[launch.kernel];
      cost.calls += weight;
      cost.flops += weight * launch.flops;
      cost.bytes += weight * launch.bytes;
      cost.limit_us += weight * launch.limit_us;
      cost.busy_us += weight * (launch.end_us - launch.start_us);
    }
  }
}

/// On a GPU, ONNX Runtime times the host, which only queues most nodes' work. A node that needs a result on the host
/// is then charged for everything still in the queue.
void infer_waits(Summary& summary) {
  // Rough rates, in units a microsecond. They only order the suspects, and tell a wait from a node's own work.
  constexpr double kFlops = 2e7;
  constexpr double kDeviceBytes = 1e6;
  constexpr double kBusBytes = 1e4;
  constexpr double kOwnWorkUs = 150;
  const Profile& profile = *summary.profile;
  const auto weight = [&](int k) {
    return summary.kernels[k].flops / kFlops + summary.kernels[k].bytes / kDeviceBytes;
  };
  std::vector<int> queue;
  for (const ProfileLaunch& launch : profile.runs[summary.typical_runs[summary.typical_runs.size() / 2]].launches) {
    const ProfileKernel& kernel = profile.kernels[launch.kernel];
    const std::string& op_type = kernel.kind;
    if (!kernel.on_gpu || holds_nodes(op_type)) continue;
    if (!is_device_copy(op_type) && !is_one_of(op_type, "NonZero NonMaxSuppression Compress Unique")) {
      const bool moves_nothing = is_one_of(op_type, "Shape Size Reshape Squeeze Unsqueeze Flatten Identity Dropout");
      if (!moves_nothing) queue.push_back(launch.kernel);
      continue;
    }
    KernelCost& cost = summary.kernels[launch.kernel];
    const double own_us = kOwnWorkUs * cost.calls + cost.bytes / kBusBytes;
    // NonMaxSuppression can take milliseconds by itself.
    const bool plausible = op_type != "NonMaxSuppression" || std::ranges::any_of(queue, [&](int k) {
                             return is_matrix_operator(profile.kernels[k].kind);
                           });
    if (cost.us > own_us && plausible && cost.waited_for.empty()) {
      std::ranges::stable_sort(queue, std::greater(), weight);
      cost.waited_for = queue;
    }
    // A copy to the GPU that returned at once has not drained the queue.
    if (op_type != "MemcpyFromHost" || cost.us > own_us) queue.clear();
  }
}

}  // namespace

double quantile(std::vector<double> values, double fraction) {
  if (values.empty()) return 0;
  std::ranges::sort(values);
  const double position = fraction * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  const std::size_t above = std::min(below + 1, values.size() - 1);
  return values[below] + (values[above] - values[below]) * (position - static_cast<double>(below));
}

std::vector<double> kernel_times(const Profile& profile, const ProfileRun& run) {
  std::vector<double> times(profile.kernels.size());
  for (const ProfileSpan& span : run.spans) {
    if (span.kind == SpanKind::kKernel) times[span.kernel] += span.end_us - span.start_us;
  }
  if (profile.engine != Engine::kOnnxRuntime) return times;
  // Nodes overlap under the parallel executor, where a share of the wall clock would say little about each.
  std::vector<double> own(times.size());
  for (const ProfileLaunch& launch : run.launches) own[launch.kernel] += launch.end_us - launch.start_us;
  for (std::size_t k = 0; k < times.size(); ++k) {
    if (own[k] != times[k] && !holds_nodes(profile.kernels[k].kind)) times[k] = own[k];
  }
  return times;
}

Summary::Summary(const Profile& source, const std::optional<std::string>& wanted_shapes)
    : profile(&source), kernels(source.kernels.size()), notes(source.notes) {
  require_sound(source);
  stalls = find_stalls(source);
  choose_runs(*this, wanted_shapes);
  std::vector<bool> ran(kernels.size());
  const auto note_kernel = [&](int kernel, int shapes) {
    if (ran[kernel]) return;
    ran[kernel] = true;
    order.push_back(kernel);
    kernels[kernel].shapes = shapes;
  };
  for (KernelCost& cost : kernels) cost.samples.reserve(runs.size());
  for (const int index : runs) {
    const ProfileRun& run = source.runs[index];
    walls.push_back(run.wall_us);
    const std::vector<double> times = kernel_times(source, run);
    for (const ProfileLaunch& launch : run.launches) note_kernel(launch.kernel, launch.shapes);
    for (int k = 0; k < kernels.size(); ++k) {
      kernels[k].samples.push_back(times[k]);
      if (times[k] > 0) note_kernel(k, -1);
    }
  }
  sample_overheads(*this);
  sample_gaps(*this);
  average_typical_runs(*this);
  if (source.engine == Engine::kOnnxRuntime && std::ranges::any_of(source.kernels, &ProfileKernel::on_gpu)) {
    infer_waits(*this);
    notes.emplace_back(
        "On a GPU, ONNX Runtime times the host: most nodes show the time to queue their work, and the work itself is "
        "charged to whatever waits next. `steppe profile MODEL` times the kernels.");
  }
}

double Summary::total_us(const std::vector<int>& some_kernels) const {
  double total = 0;
  for (const int kernel : some_kernels) total += kernels[kernel].us;
  return total;
}

double Summary::stall_us_per_run() const {
  double total = 0;
  for (const Stall& stall : stalls) total += stall.extra_us;
  return stalls.empty() ? 0
                        : total / static_cast<double>(std::ranges::count(profile->runs, false, &ProfileRun::warm_up));
}

void require_sound(const Profile& profile, const std::string& subject) {
  const auto require = [&](bool holds, const char* problem) {
    if (!holds) fail(ErrorKind::kInvalidArgument, "{} is damaged: {}", subject, problem);
  };
  const auto kernels = std::ssize(profile.kernels);
  const auto labels = std::ssize(profile.labels);
  require(!profile.runs.empty(), "it holds no run");
  for (const ProfileKernel& kernel : profile.kernels)
    require(kernel.parent < kernels, "a kernel's parent is not listed");
  for (const ProfileRun& run : profile.runs) {
    require(run.wall_us >= 0, "a run ends before it starts");
    for (const ProfileSpan& span : run.spans) {
      require(span.kernel < kernels && (span.kernel >= 0 || span.kind != SpanKind::kKernel),
              "a span's kernel is not listed");
      require(span.label < labels, "a span's label is not listed");
      require(span.end_us >= span.start_us, "a span ends before it starts");
    }
    for (const ProfileLaunch& launch : run.launches) {
      require(launch.kernel >= 0 && launch.kernel < kernels, "a launch's kernel is not listed");
      require(launch.shapes < labels, "a launch's shapes are not listed");
      require(launch.end_us >= launch.start_us, "a launch ends before it starts");
    }
  }
}

}  // namespace steppe::profiling
