#include "profile/report/page.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "profile/summary/operators.h"
#include "profile/summary/words.h"

namespace steppe::profiling {
namespace {

struct Source {
  std::string_view name;
  std::string_view text;
};

constexpr Source kSources[] = {
#include "page_sources.inc"
};

std::string_view source(std::string_view name) {
  const Source* found = std::ranges::find(kSources, name, &Source::name);
  expect(found != std::end(kSources), "the page's sources are built in");
  return found->text;
}

/// The runs whose spans the page holds: the most telling first, until the page is large enough.
std::set<int> choose_drawn_runs(const Summary& summary, int typical) {
  constexpr std::size_t kMostSpans = 50'000;
  constexpr std::size_t kMostRuns = 40;
  const std::vector<ProfileRun>& runs = summary.profile->runs;
  std::vector<int> wanted{typical, 0, summary.runs[std::ranges::max_element(summary.walls) - summary.walls.begin()]};
  for (const Stall& stall : summary.stalls) wanted.push_back(stall.run);
  wanted.insert(wanted.end(), summary.runs.begin(), summary.runs.end());
  std::set<int> drawn;
  std::size_t spans = 0;
  for (const int run : wanted) {
    if (spans > kMostSpans || drawn.size() == kMostRuns) break;
    if (drawn.insert(run).second) spans += runs[run].spans.size();
  }
  return drawn;
}

}  // namespace

void write_timeline(JsonWriter& json, const Summary& summary) {
  const Profile& profile = *summary.profile;
  const int typical = summary.typical_runs[summary.typical_runs.size() / 2];
  json.open('{').member("title", describe_engine(profile)).member("typical", typical).key("kernels").open('[');
  for (std::size_t k = 0; k < profile.kernels.size(); ++k) {
    json.tuple(name_of(profile.kernels[k]), operator_of(profile.kernels[k]), !summary.kernels[k].waited_for.empty());
  }
  std::vector<const char*> roles;
  for (const ProfileRun& run : profile.runs) roles.push_back(run.warm_up ? "warm-up" : "other shapes");
  for (const Stall& stall : summary.stalls) roles[stall.run] = "stall";
  for (const int run : summary.runs) roles[run] = "counted";
  json.close(']').key("runs").open('[');
  const std::set<int> drawn = choose_drawn_runs(summary, typical);
  for (int i = 0; i < profile.runs.size(); ++i) {
    const ProfileRun& run = profile.runs[i];
    json.line().open('{').member("wall_us", run.wall_us).member("role", roles[i]).member("shapes", run.shapes);
    if (drawn.contains(i)) {
      json.key("spans").open('[');
      for (const ProfileSpan& span : run.spans) {
        json.tuple(key_of(span.kind), span.kernel, span.label < 0 ? "" : profile.labels[span.label], span.start_us,
                   span.end_us);
      }
      json.close(']');
    }
    json.close('}');
  }
  json.close(']').close('}');
}

std::string make_page(const std::string& data) {
  // The policy keeps the page from loading or sending anything.
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<title>Steppe</title>
<style>
{}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
<main></main>
<script id="data" type="application/json">{}</script>
<script>
"use strict";
{}{}{}</script>
</body>
</html>
)",
                     source("page.css"), data, source("parts.js"), source("timeline.js"), source("page.js"));
}

}  // namespace steppe::profiling
