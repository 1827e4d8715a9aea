// What the program says about its own use.
#pragma once

#include <string>
#include <string_view>

namespace steppe::cli {

/// What ends the help of a subcommand, or for "steppe" that of the program.
std::string help_footer(std::string_view command);

}  // namespace steppe::cli
