// Counts and tables for the terminal.
#pragma once

#include <string>
#include <vector>

#include "steppe/text.h"

namespace steppe {

/// One row for `format_table`.
using Row = std::vector<std::string>;

}  // namespace steppe
