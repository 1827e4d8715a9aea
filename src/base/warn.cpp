#include "base/warn.h"

#include <fmt/format.h>

#include <cstdio>
#include <system_error>

#include "steppe/terminal.h"

namespace steppe {

void warn(std::string_view message) {
  try {
    fmt::print(stderr, "{} {}\n", coloured("steppe:", Colour::kYellow), message);
  } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a closed stream is no reason to fail a run.
  }
}

}  // namespace steppe
