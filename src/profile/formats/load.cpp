#include "base/fail.h"
#include "profile/formats/readers.h"

namespace steppe {
namespace {

using profiling::JsonReader;

[[noreturn]] void refuse(const JsonReader& json, const char* why) {
  fail(ErrorKind::kInvalidArgument,
       "{} is not a profile: {}. Steppe reads the files of `steppe profile`, of ONNX Runtime's enable_profiling, and "
       "of trtexec's --exportProfile and --exportTimes.",
       json.file(), why);
}

Profile read_any(JsonReader& json) {
  const std::string_view whole_start = json.ahead().substr(0, 1 << 16);
  const std::size_t first = whole_start.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) refuse(json, "it is empty");
  const std::string_view start = whole_start.substr(first);
  const auto holds = [&](std::string_view text) { return start.find(text) != std::string_view::npos; };
  if (start[0] == '[') {
    if (holds("\"ph\"") && holds("\"cat\"")) return profiling::read_ort(json);
    if (holds("\"averageMs\"")) return profiling::read_trtexec_layers(json);
    if (holds("\"computeMs\"")) return profiling::read_trtexec_times(json);
    refuse(json, "it holds no timed events");
  }
  if (start[0] != '{') refuse(json, start[0] == '\x08' ? "it looks like an ONNX model" : "it is not JSON");
  if (holds("\"steppe-profile\"")) return profiling::read_steppe(json);
  if (holds("\"Layers\"")) refuse(json, "it is trtexec's list of layers (--exportLayerInfo), which holds no times");
  if (holds("\"traceEvents\"")) refuse(json, "it is a trace for a viewer such as Perfetto");
  refuse(json, "it is JSON of another kind");
}

}  // namespace

Profile load_profile(const std::filesystem::path& path) {
  JsonReader json(path);
  Profile profile = read_any(json);
  if (profile.runs.empty()) {
    fail(ErrorKind::kInvalidArgument, "{} is not a profile of a run: it ends before the model has run", json.file());
  }
  profile.file = path.string();
  return profile;
}

}  // namespace steppe
