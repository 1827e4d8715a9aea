// trtexec's two files of times: one by layer, averaged over the runs, and one by run, without layers.
#include <algorithm>

#include "base/text.h"
#include "profile/formats/readers.h"
#include "profile/summary/operators.h"

namespace steppe::profiling {
namespace {

/// The file gives no operators, but exporters put them in names: "Conv_3", "/layer1/conv/Conv", "Conv__12".
std::string guess_operator(std::string_view name) {
  name.remove_prefix(name.rfind('/') + 1);
  if (name.starts_with("node_")) name.remove_prefix(5);
  name = name.substr(0, name.find('_'));
  return is_public_operator(name) ? std::string(name) : "";
}

/// Fused layers are named "a + b", "a || b", "PWN(a, b)" or "{ForeignNode[first...last]}".
std::vector<ProfileNode> split_layer(std::string_view name) {
  constexpr std::string_view kSeparators[] = {" + ", " || ", "PWN(", ", ", "{ForeignNode[", "...", "]}"};
  const bool has_brackets = name.find("PWN(") != std::string_view::npos;
  std::vector<ProfileNode> nodes;
  while (!name.empty()) {
    std::size_t end = name.size();
    std::size_t next = name.size();
    for (const std::string_view separator : kSeparators) {
      const std::size_t at = name.find(separator);
      if (at >= end || (separator == ", " && !has_brackets)) continue;
      end = at;
      next = at + separator.size();
    }
    std::string_view part = name.substr(0, end);
    while (has_brackets && part.ends_with(')')) part.remove_suffix(1);
    if (!part.empty()) nodes.push_back({std::string(part), guess_operator(part)});
    name.remove_prefix(next);
  }
  put_matrix_operators_first(nodes);
  return nodes;
}

ProfileKernel make_layer(const std::string& name) {
  if (name.starts_with("Reformatting CopyNode")) return {name, "Reformat", "", true, {{name, "Reformat"}}};
  return {name, name.starts_with("{ForeignNode") ? "ForeignNode" : "layer", "", true, split_layer(name)};
}

template <class Function>
void read_rows(JsonReader& json, Profile& profile, const Function& read_row) {
  profile.engine = Engine::kTensorRt;
  profile.environment["device"] = "gpu";
  try {
    json.array(read_row);
  } catch (const CutOff&) {
    profile.notes.emplace_back(kCutOffNote);
  }
}

}  // namespace

Profile read_trtexec_layers(JsonReader& json) {
  Profile profile;
  ProfileRun run;
  int count = 1;
  read_rows(json, profile, [&] {
    std::string name;
    double average_ms = -1;
    double median_ms = -1;
    json.object([&](std::string_view key) {
      if (key == "name") {
        name = json.name();
      } else if (key == "averageMs") {
        average_ms = json.number();
      } else if (key == "medianMs") {
        median_ms = json.number();
      } else if (key == "count") {
        count = json.integer();
      } else {
        json.skip();
      }
    });
    if (average_ms < 0) return;
    const int kernel = static_cast<int>(profile.kernels.size());
    const double end = run.wall_us + 1000 * (median_ms >= 0 ? median_ms : average_ms);
    profile.kernels.push_back(make_layer(name));
    run.launches.push_back({kernel, -1, run.wall_us, end});
    run.spans.push_back({SpanKind::kKernel, kernel, -1, run.wall_us, end});
    run.wall_us = end;
  });
  profile.notes.push_back("This is the sum of the layers' times, from " + counted(count, "run") +
                          ". Timing each layer slows it a little; the file of --exportTimes has the real latency.");
  if (!run.launches.empty()) profile.runs.push_back(std::move(run));
  return profile;
}

Profile read_trtexec_times(JsonReader& json) {
  Profile profile;
  profile.kernels.push_back({"all layers", "engine", "", true});
  const int input_copies = profile.label("input copies");
  const int output_copies = profile.label("output copies");
  read_rows(json, profile, [&] {
    ProfileRun run;
    double in_us = 0;
    double compute_us = 0;
    double out_us = 0;
    json.object([&](std::string_view key) {
      double* const field = key == "h2dMs" || key == "inMs"             ? &in_us
                            : key == "computeMs"                        ? &compute_us
                            : key == "d2hMs" || key == "outMs"          ? &out_us
                            : key == "startH2dMs" || key == "startInMs" ? &run.start_us
                                                                        : nullptr;
      if (field == nullptr) return json.skip();
      *field = 1000 * std::max(0.0, json.number());
    });
    const double computed = in_us + compute_us;
    run.wall_us = computed + out_us;
    run.spans = {{SpanKind::kCopy, -1, input_copies, 0, in_us},
                 {SpanKind::kKernel, 0, -1, in_us, computed},
                 {SpanKind::kCopy, -1, output_copies, computed, run.wall_us}};
    run.launches = {{0, -1, in_us, computed}};
    profile.runs.push_back(std::move(run));
  });
  profile.notes.emplace_back("This file times whole runs. For the layers, run trtexec with --exportProfile.");
  return profile;
}

}  // namespace steppe::profiling
