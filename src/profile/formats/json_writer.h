#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace steppe::profiling {

/// Appends JSON to a string, with no tree in memory: a profile can hold millions of values. The text is also safe
/// inside a page's script element and on a terminal.
class JsonWriter {
 public:
  JsonWriter& open(char bracket);
  JsonWriter& close(char bracket);
  /// Starts a new line before the next key or element.
  JsonWriter& line();
  JsonWriter& key(std::string_view name);

  JsonWriter& value(std::string_view text);
  JsonWriter& value(const char* text) { return value(std::string_view(text)); }
  /// Rounded to six decimals.
  JsonWriter& value(double number);
  JsonWriter& value(int number) { return value(static_cast<double>(number)); }
  JsonWriter& value(bool flag) { return raw(flag ? "true" : "false"); }
  JsonWriter& value(const std::map<std::string, std::string>& entries);
  template <class Element>
  JsonWriter& value(const std::vector<Element>& elements) {
    open('[');
    for (const Element& element : elements) value(element);
    return close(']');
  }
  /// A value that is JSON already.
  JsonWriter& raw(std::string_view json);

  template <class Value>
  JsonWriter& member(std::string_view name, const Value& content) {
    return key(name).value(content);
  }
  template <class... Values>
  JsonWriter& tuple(const Values&... values) {
    open('[');
    (value(values), ...);
    return close(']');
  }

  std::string finish() { return std::move(text_ += '\n'); }

 private:
  std::string text_;
  bool needs_comma_ = false;
};

}  // namespace steppe::profiling
