// The Chrome trace format, which Perfetto opens.
#include <fmt/core.h>

#include <algorithm>

#include "profile/formats/json_writer.h"
#include "profile/summary/operators.h"
#include "profile/summary/summary.h"
#include "profile/summary/words.h"

namespace steppe {
namespace profiling {
namespace {

constexpr int kRunsTrack = 1;
constexpr int kClockTrack = 2;
constexpr int kFirstLane = 3;

/// Leaves the event's `args` open.
void begin_slice(JsonWriter& json, int track, const char* category, const std::string& name, double start, double end) {
  json.line().open('{').member("ph", "X").member("pid", 1).member("tid", track).member("cat", category);
  json.member("name", name.empty() ? category : name)
      .member("ts", start)
      .member("dur", end - start)
      .key("args")
      .open('{');
}

void end_slice(JsonWriter& json) { json.close('}').close('}'); }

void write_title(JsonWriter& json, const char* what, int track, const std::string& title) {
  json.line().open('{').member("ph", "M").member("pid", 1).member("tid", track).member("name", what);
  json.key("args").open('{').member("name", title).close('}').close('}');
}

void write_launch(JsonWriter& json, const Profile& profile, const ProfileLaunch& launch, double origin, int track) {
  const ProfileKernel& kernel = profile.kernels[launch.kernel];
  begin_slice(json, track, "launch", name_of(kernel), origin + launch.start_us, origin + launch.end_us);
  json.member("operator", operator_of(kernel)).member("implementation", kernel.detail);
  if (kernel.nodes.size() > 1) json.member("nodes", node_names(profile, {launch.kernel}));
  if (launch.shapes >= 0) json.member("shapes", profile.labels[launch.shapes]);
  if (launch.flops > 0) json.member("flops", launch.flops);
  if (launch.bytes > 0) json.member("bytes", launch.bytes);
  if (launch.limit_us > 0) json.member("limit_us", launch.limit_us);
  end_slice(json);
}

}  // namespace
}  // namespace profiling

std::string trace_json(const Profile& source) {
  using namespace profiling;
  require_sound(source);
  JsonWriter json;
  json.open('{').member("displayTimeUnit", "ns").key("traceEvents").open('[');
  write_title(json, "process_name", 0, describe_engine(source));
  write_title(json, "thread_name", kRunsTrack, "Runs");
  write_title(json, "thread_name", kClockTrack, "Wall clock");
  // Slices of one track must not overlap, so launches that do go to further lanes, and runs follow one another.
  std::vector<double> lane_ends;
  double previous_end = 0;
  int number = 0;
  for (const ProfileRun& run : source.runs) {
    const double origin = std::max(run.start_us, previous_end);
    previous_end = origin + run.wall_us;
    const std::string title = fmt::format("run {}{}", ++number, run.warm_up ? " (warm-up)" : "");
    begin_slice(json, kRunsTrack, "run", title, origin, previous_end);
    end_slice(json.member("shapes", run.shapes));
    for (const ProfileSpan& span : run.spans) {
      const std::string name = span.label >= 0    ? source.labels[span.label]
                               : span.kernel >= 0 ? name_of(source.kernels[span.kernel])
                                                  : "";
      begin_slice(json, kClockTrack, key_of(span.kind), name, origin + span.start_us, origin + span.end_us);
      end_slice(json);
    }
    for (const ProfileLaunch& launch : run.launches) {
      const auto is_free = [&](double end) { return end <= origin + launch.start_us; };
      const int lane = static_cast<int>(std::ranges::find_if(lane_ends, is_free) - lane_ends.begin());
      if (lane == std::ssize(lane_ends)) {
        lane_ends.emplace_back();
        write_title(json, "thread_name", kFirstLane + lane, fmt::format("Kernels {}", lane + 1));
      }
      lane_ends[lane] = origin + launch.end_us;
      write_launch(json, source, launch, origin, kFirstLane + lane);
    }
  }
  return json.close(']').close('}').finish();
}

}  // namespace steppe
