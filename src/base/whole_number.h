#pragma once

#include <charconv>
#include <string>

#include "base/fail.h"

namespace steppe {

/// The value of the setting `key`, which a host such as ONNX Runtime or Triton gives as text.
template <class Number>
Number whole_number(const std::string& key, const std::string& text) {
  Number number = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (problem != std::errc() || *end != '\0' || text.starts_with('-')) {
    fail(ErrorKind::kInvalidArgument, "the option {} is {}, but must be a whole number", key, quote(text));
  }
  return number;
}

}  // namespace steppe
