#include "profile/formats/json_writer.h"

#include <fmt/core.h>

#include <cmath>

#include "base/fail.h"

namespace steppe::profiling {
namespace {

/// Consumes the run of bytes above ASCII that starts `text`. JSON cannot hold invalid UTF-8, so it becomes "\xNN".
void append_beyond_ascii(std::string& json, std::string_view& text) {
  std::size_t length = 0;
  while (length < text.size() && static_cast<unsigned char>(text[length]) >= 0x80) ++length;
  for (const char byte : printable(text.substr(0, length))) json.append(byte == '\\' ? 2 : 1, byte);
  text.remove_prefix(length);
}

}  // namespace

JsonWriter& JsonWriter::raw(std::string_view json) {
  if (needs_comma_) text_ += ',';
  text_ += json;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::open(char bracket) {
  raw({&bracket, 1});
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  text_ += bracket;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::line() { return open('\n'); }

JsonWriter& JsonWriter::key(std::string_view name) {
  value(name);
  text_ += ": ";
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view text) {
  raw("\"");
  while (!text.empty()) {
    const auto byte = static_cast<unsigned char>(text[0]);
    if (byte >= 0x80) {
      append_beyond_ascii(text_, text);
      continue;
    }
    if (byte < ' ' || byte == 0x7f || byte == '<') {
      text_ += fmt::format("\\u{:04x}", byte);
    } else {
      if (byte == '"' || byte == '\\') text_ += '\\';
      text_ += text[0];
    }
    text.remove_prefix(1);
  }
  text_ += '"';
  return *this;
}

JsonWriter& JsonWriter::value(double number) {
  if (!std::isfinite(number)) return raw("0");
  return raw(fmt::format("{}", std::abs(number) < 1e9 ? std::round(number * 1e6) / 1e6 + 0.0 : number));
}

JsonWriter& JsonWriter::value(const std::map<std::string, std::string>& entries) {
  open('{');
  for (const auto& [name, text] : entries) member(name, text);
  return close('}');
}

}  // namespace steppe::profiling
