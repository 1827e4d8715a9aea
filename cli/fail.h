#pragma once

#include <fmt/core.h>

#include <utility>

#include "steppe/error.h"
#include "steppe/text.h"

namespace steppe::cli {

template <class... Args>
[[noreturn]] void fail(ErrorKind kind, fmt::format_string<Args...> format, Args&&... args) {
  throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace steppe::cli
