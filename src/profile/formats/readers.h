// One reader for each kind of file. Each starts at the file's outermost bracket.
#pragma once

#include "profile/formats/json_reader.h"
#include "steppe/profile.h"

namespace steppe::profiling {

Profile read_steppe(JsonReader& json);
Profile read_ort(JsonReader& json);
/// The file of --exportProfile.
Profile read_trtexec_layers(JsonReader& json);
/// The file of --exportTimes.
Profile read_trtexec_times(JsonReader& json);

inline constexpr const char* kCutOffNote = "The file is cut off. This is a reading of what it holds.";

}  // namespace steppe::profiling
