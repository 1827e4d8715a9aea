// Text for messages and tables, as Steppe's own errors and reports write it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "steppe/error.h"

namespace steppe {

/// A user's text with control characters and invalid UTF-8 escaped, safe to print on a terminal.
STEPPE_API std::string printable(std::string_view text);

/// `printable(text)` between double quotes.
STEPPE_API std::string quote(std::string_view text);

/// The quoted `name` of the first few values, or "none".
template <class Values>
std::string list_names(const Values& values) {
  constexpr std::size_t kMostShown = 20;
  std::string text;
  for (std::size_t i = 0; i < values.size() && i < kMostShown; ++i) text += (i > 0 ? ", " : "") + quote(values[i].name);
  if (values.size() > kMostShown) text += " and " + std::to_string(values.size() - kMostShown) + " more";
  return values.empty() ? "none" : text;
}

/// "1 kernel" or "2 kernels".
STEPPE_API std::string counted(std::int64_t count, const char* noun);

/// Rows in aligned columns. The cells are taken as they are: pass a user's text through `printable`.
STEPPE_API std::string format_table(const std::vector<std::vector<std::string>>& rows, const char* indent = "");

/// A sentence to end a message with, `. Did you mean "image"?`, or nothing if none of `known` is close to `typed`.
STEPPE_API std::string did_you_mean(std::string_view typed, const std::vector<std::string>& known);

}  // namespace steppe
