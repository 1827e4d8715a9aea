#pragma once

#include <string_view>

namespace steppe {

/// Writes a line to standard error, about something that Steppe has worked round.
void warn(std::string_view message);

}  // namespace steppe
