// A diff as text, JSON and a page.
#include <algorithm>
#include <cmath>
#include <set>

#include "base/fail.h"
#include "base/text.h"
#include "profile/diff/comparison.h"
#include "profile/report/page.h"
#include "profile/summary/words.h"

namespace steppe {
namespace profiling {
namespace {

using State = Diff::State;

constexpr Spelling<Verdict> kVerdictKeys[] = {
    {Verdict::kSame, "same"}, {Verdict::kSlower, "slower"}, {Verdict::kFaster, "faster"}};

std::string headline(const State& state) {
  const std::string times = fmt::format("{} to {}", format_time(state.wall.before()), format_time(state.wall.after()));
  if (state.verdict == Verdict::kSame) return fmt::format("No change beyond the noise: {}", times);
  const char* way = state.verdict == Verdict::kSlower ? "Slower" : "Faster";
  const std::string share = format_share(std::abs(state.change_percent), 100);
  if (state.rests_on_causes)
    return fmt::format("{} by {}, going by the causes below; whole runs went from {}", way, share, times);
  const double low = std::min(state.wall.before(), state.wall.after());
  const double ratio = low > 0 ? std::max(state.wall.before(), state.wall.after()) / low : 0;
  if (ratio >= 2) return fmt::format("{} by a factor of {:.1f}: {}", way, ratio, times);
  return fmt::format("{} by {}: {}", way, share, times);
}

std::string describe_side(const State& state, int side) {
  const Profile& profile = state.profiles[side];
  const Samples& walls = state.summaries[side].walls;
  const std::string text = describe_profile(profile);
  if (walls.size() == 1) return text + ", " + format_time(walls[0]);
  return fmt::format("{}, {} runs of {} to {}", text, walls.size(), format_time(std::ranges::min(walls)),
                     format_time(std::ranges::max(walls)));
}

std::vector<std::pair<std::string, Change>> operators_by_change(const State& state) {
  std::vector<std::pair<std::string, Change>> operators(state.operators.begin(), state.operators.end());
  std::ranges::stable_sort(operators, std::greater(), [](const auto& entry) { return std::abs(entry.second.delta()); });
  return operators;
}

JsonWriter& write_times(JsonWriter& json, const Change& change) {
  return json.member("before_ms", change.before() / 1000).member("after_ms", change.after() / 1000);
}

void write_diff(JsonWriter& json, const State& state) {
  json.open('{').member("verdict", spell(kVerdictKeys, state.verdict)).member("summary", headline(state));
  json.line().member("change_percent", state.change_percent).member("needs_more_runs", state.needs_more_runs);
  json.member("matched_percent", 100 * state.matched_share);
  for (int side = 0; side < 2; ++side) {
    const Profile& profile = state.profiles[side];
    json.line().key(side == 0 ? "before" : "after").open('{').member("engine", key_of(profile.engine));
    json.member("wall_ms", median(state.wall.samples[side]) / 1000).member("summary", describe_side(state, side));
    json.member("runs", static_cast<int>(state.wall.samples[side].size()));
    json.member("file", profile.file).member("environment", profile.environment).close('}');
  }
  json.line().key("causes").open('[');
  for (const Cause& cause : state.causes) {
    json.line().open('{').member("nodes", cause.nodes).member("op_types", cause.op_types);
    json.member("delta_ms", cause.delta_ms()).member("before_ms", cause.before_ms).member("after_ms", cause.after_ms);
    json.member("title", cause.title)
        .member("reason", cause.title + ". " + cause.reason)
        .member("advice", cause.advice);
    json.member("inferred", cause.inferred).close('}');
  }
  json.close(']').line().member("notes", state.notes).line().key("operators").open('[');
  for (const auto& [op_type, change] : operators_by_change(state)) {
    write_times(json.line().open('{').member("op_type", op_type), change).close('}');
  }
  json.close(']').line().key("matches").open('[');
  for (const State::Entry& entry : state.entries) {
    json.line().open('{').member("nodes", state.nodes_of(entry)).member("op_types", state.types_of(entry));
    write_times(json, entry.change).member("is_cause", entry.is_cause).close('}');
  }
  json.close(']').close('}');
}

}  // namespace
}  // namespace profiling

std::string Diff::text(int top) const {
  using namespace profiling;
  constexpr std::size_t kMostOperators = 6;
  const State& state = *state_;
  std::string text = headline(state) + ".\n";
  text += format_table({{"Before", describe_side(state, 0)},
                        {"After", describe_side(state, 1)},
                        {"Matched", fmt::format("{:.1f}% of the node time", 100 * state.matched_share)}},
                       "  ");
  text += state.causes.empty() ? "\nNo operator changed by more than the noise.\n" : "\nCauses\n";
  std::set<std::string> advised{""};
  double rest_ms = 0;
  for (int i = 0; i < state.causes.size(); ++i) {
    const Cause& cause = state.causes[i];
    if (i >= top) {
      rest_ms += cause.delta_ms();
      continue;
    }
    text +=
        wrap(fmt::format("{:3}. ", i + 1), fmt::format("{}: {}.", format_change(1000 * cause.delta_ms()), cause.title));
    text += wrap("     ", cause.reason);
    if (advised.insert(cause.advice).second) text += wrap("     Try: ", cause.advice);
  }
  if (const auto rest = std::ssize(state.causes) - std::max(top, 0); rest > 0) {
    text += fmt::format("     {} for {}.\n", format_change(1000 * rest_ms), counted(rest, "smaller cause"));
  }
  if (!state.causes.empty()) {
    std::vector<Row> rows{{"change", "before", "after", "operator"}};
    for (const auto& [op_type, change] : operators_by_change(state)) {
      if (rows.size() > kMostOperators) break;
      rows.push_back({format_change(change.delta()), format_time(change.before()), format_time(change.after()),
                      printable(op_type)});
    }
    text += "\nBy operator\n" + format_table(rows, "  ");
  }
  if (!state.notes.empty()) text += '\n';
  for (const std::string& note : state.notes) text += wrap("Note: ", note);
  return text;
}

std::string Diff::json() const {
  profiling::JsonWriter json;
  profiling::write_diff(json, *state_);
  return json.finish();
}

std::string Diff::html() const {
  profiling::JsonWriter json;
  profiling::write_diff(json.open('{').key("diff"), *state_);
  profiling::write_timeline(json.key("before"), state_->summaries[0]);
  profiling::write_timeline(json.key("after"), state_->summaries[1]);
  return profiling::make_page(json.close('}').finish());
}

}  // namespace steppe
