#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <utility>

#include "steppe/error.h"
#include "steppe/text.h"

namespace steppe {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

/// For Steppe's own bugs, never for a user's model or data.
inline void expect(bool holds, const char* what) {
  if (!holds) fail(ErrorKind::kInternal, "internal error: expected that {}. Please report this.", what);
}

}  // namespace steppe
