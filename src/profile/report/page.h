#pragma once

#include <string>

#include "profile/formats/json_writer.h"
#include "profile/summary/summary.h"

namespace steppe::profiling {

/// Writes, as one object, what the page draws of a profile's runs.
void write_timeline(JsonWriter& json, const Summary& summary);

/// The page that shows `data`, which is JSON from a `JsonWriter`.
std::string make_page(const std::string& data);

}  // namespace steppe::profiling
