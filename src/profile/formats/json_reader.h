#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "profile/formats/compression.h"

namespace steppe::profiling {

/// Thrown when the file ends inside a value. A reader catches it and keeps what it has.
struct CutOff {};

/// Pulls JSON values from a file in constant memory. No JSON library serves here: ONNX Runtime and trtexec write names
/// without escaping them, so their files need not be JSON.
class JsonReader {
 public:
  explicit JsonReader(const std::filesystem::path& path);

  /// The file's name, quoted for a message.
  const std::string& file() const { return file_; }
  /// The next 64 KiB or more, unless the file ends first. Consumes nothing.
  std::string_view ahead();
  /// The next character that is not white space.
  char peek() {
    if (position_ + 1 < size_) {
      if (buffer_[position_] == ' ') ++position_;
      if (buffer_[position_] > ' ') return buffer_[position_];
    }
    return peek_past_space();
  }

  /// Calls `read_value(key)` for each member. It must consume the value.
  template <class Function>
  void object(const Function& read_value) {
    require('{');
    for (std::string key; more('}');) {
      read_string(key);
      require(':');
      read_value(std::string_view(key));
    }
  }
  template <class Function>
  void array(const Function& read_element) {
    require('[');
    while (more(']')) read_element();
  }

  std::string string();
  /// A string that its writer may not have escaped.
  std::string name();
  /// A finite number, bare or in quotes.
  double number();
  int integer();
  /// An integer as the file spells it, bare or in quotes. Valid until the next call.
  std::string_view digits();
  bool boolean();
  void skip();

  [[noreturn]] void fail_here(std::string_view expected) const;

 private:
  bool refill();
  char take() {
    if (position_ == size_ && !refill()) throw CutOff();
    return buffer_[position_++];
  }
  char peek_past_space();
  [[noreturn]] void fail_to_find(char wanted) const;
  void require(char wanted) {
    if (peek() != wanted) fail_to_find(wanted);
    ++position_;
  }
  /// Steps over a comma or the closing bracket, and says whether another element follows.
  bool more(char closing) {
    if (peek() == ',') ++position_;
    if (peek() != closing) return true;
    ++position_;
    return false;
  }
  void read_string(std::string& text);
  void skip_string();
  std::string_view bare_word();

  std::string file_;
  std::unique_ptr<ByteSource> source_;
  std::string buffer_;
  std::size_t position_ = 0;
  std::size_t size_ = 0;
  std::uint64_t dropped_ = 0;
  bool ended_ = false;
};

}  // namespace steppe::profiling
