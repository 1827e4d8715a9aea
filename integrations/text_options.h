// The options of a session as text, which is how ONNX Runtime and Triton give them.
#pragma once

#include <charconv>
#include <string>

#include "base/fail.h"
#include "steppe/session.h"

namespace steppe {

template <class Number>
Number whole_number(const std::string& key, const std::string& text) {
  Number number = 0;
  const auto [end, problem] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (problem != std::errc() || *end != '\0' || text.starts_with('-')) {
    fail(ErrorKind::kInvalidArgument, "the option {} is {}, but must be a whole number", key, quote(text));
  }
  return number;
}

/// Returns whether the key is one of Steppe's.
inline bool set_session_option(SessionOptions& options, const std::string& key, const std::string& value) {
  if (key == "device") {
    options.device = parse_device(value);
  } else if (key == "precision") {
    options.precision = parse_precision(value);
  } else if (key == "keep_fp32") {
    options.keep_fp32 = {value};
  } else if (key == "cache_dir") {
    options.cache_dir = value;
  } else if (key == "gpu_mem_limit") {
    options.gpu_mem_limit = whole_number<std::size_t>(key, value);
  } else if (key == "threads") {
    options.threads = whole_number<int>(key, value);
  } else {
    return false;
  }
  return true;
}

}  // namespace steppe
