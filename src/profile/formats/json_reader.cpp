#include "profile/formats/json_reader.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstring>
#include <optional>

#include "base/fail.h"

namespace steppe::profiling {
namespace {

constexpr std::size_t kLookahead = 1 << 16;
constexpr std::size_t kBufferSize = 1 << 20;
constexpr std::string_view kSpace = " \t\r\n";
constexpr std::size_t kNone = std::string_view::npos;

void append_utf8(std::string& text, unsigned code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const int tail = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xff80 >> tail) | (code >> (6 * tail)));
  for (int i = tail - 1; i >= 0; --i) text += static_cast<char>(0x80 | ((code >> (6 * i)) & 0x3f));
}

bool is_high_surrogate(unsigned unit) { return (unit & 0xfc00) == 0xd800; }
unsigned join_surrogates(unsigned high, unsigned low) { return 0x10000 + ((high & 0x3ff) << 10) + (low & 0x3ff); }

/// Consumes the four digits of a \u escape.
std::optional<unsigned> take_code_unit(std::string_view& text) {
  unsigned unit = 0;
  if (text.size() < 4 || std::from_chars(text.data(), text.data() + 4, unit, 16).ptr != text.data() + 4) return {};
  text.remove_prefix(4);
  return unit;
}

/// The text that `raw` spells between a JSON string's quotes, if it is valid there.
std::optional<std::string> unescape(std::string_view raw) {
  constexpr std::string_view kLetters = "\"\\/bfnrt";
  constexpr std::string_view kMeanings = "\"\\/\b\f\n\r\t";
  std::string text;
  for (std::size_t at = 0; (at = raw.find_first_of("\\\"")) != kNone;) {
    if (raw[at] == '"' || at + 1 == raw.size()) return {};
    text += raw.substr(0, at);
    const char letter = raw[at + 1];
    raw.remove_prefix(at + 2);
    if (const std::size_t index = kLetters.find(letter); index != kNone) {
      text += kMeanings[index];
      continue;
    }
    std::optional<unsigned> code = letter == 'u' ? take_code_unit(raw) : std::nullopt;
    if (!code) return {};
    if (is_high_surrogate(*code) && raw.starts_with("\\u")) {
      raw.remove_prefix(2);
      const std::optional<unsigned> low = take_code_unit(raw);
      if (!low) return {};
      code = join_surrogates(*code, *low);
    }
    append_utf8(text, *code);
  }
  return text += raw;
}

/// Whether what follows a quote is the end of an object, or a comma and another member's key.
bool follows_a_value(std::string_view rest) {
  const auto take = [&](std::string_view choices) {
    const std::size_t at = rest.find_first_not_of(kSpace);
    if (at == kNone || choices.find(rest[at]) == kNone) return false;
    rest.remove_prefix(at + 1);
    return true;
  };
  if (take("}")) return take(",]}");
  if (!take(",") || !take("\"")) return false;
  while (!rest.empty() && (std::isalnum(static_cast<unsigned char>(rest[0])) != 0 || rest[0] == '_')) {
    rest.remove_prefix(1);
  }
  return take("\"") && take(":");
}

/// Where the string that began just before `text` ends, if it is escaped.
std::size_t find_closing_quote(std::string_view text) {
  for (std::size_t i = 0; i < text.size(); i += text[i] == '\\' ? 2 : 1) {
    if (text[i] == '"') return i;
  }
  return kNone;
}

/// Windows PowerShell writes redirected output as UTF-16.
class Utf16Source : public ByteSource {
 public:
  Utf16Source(std::unique_ptr<ByteSource> source, bool big_endian)
      : source_(std::move(source)), big_endian_(big_endian) {}

  std::size_t read(char* into, std::size_t size) override {
    while (text_.size() < size && decode_more()) continue;
    const std::size_t count = text_.copy(into, size);
    text_.erase(0, count);
    return count;
  }

 private:
  bool decode_more() {
    std::string bytes(kLookahead, '\0');
    bytes.resize(source_->read(bytes.data(), bytes.size()));
    for (std::size_t i = 0; i + 1 < bytes.size(); i += 2) {
      const unsigned unit = static_cast<unsigned char>(bytes[i + (big_endian_ ? 0 : 1)]) << 8 |
                            static_cast<unsigned char>(bytes[i + (big_endian_ ? 1 : 0)]);
      if (!is_high_surrogate(unit)) append_utf8(text_, high_ != 0 ? join_surrogates(high_, unit) : unit);
      high_ = is_high_surrogate(unit) ? unit : 0;
    }
    return !bytes.empty();
  }

  std::unique_ptr<ByteSource> source_;
  bool big_endian_;
  unsigned high_ = 0;
  std::string text_;
};

}  // namespace

JsonReader::JsonReader(const std::filesystem::path& path)
    : file_(quote(path.string())), source_(open_decompressed(path)), buffer_(kBufferSize, '\0') {
  size_ = source_->read(buffer_.data(), 2);
  if (buffer_.starts_with("\xff\xfe") || buffer_.starts_with("\xfe\xff")) {
    source_ = std::make_unique<Utf16Source>(std::move(source_), buffer_[0] == '\xfe');
    size_ = 0;
  }
  if (ahead().starts_with("\xef\xbb\xbf")) position_ = 3;
}

bool JsonReader::refill() {
  if (ended_) return false;
  std::memmove(buffer_.data(), buffer_.data() + position_, size_ - position_);
  dropped_ += position_;
  size_ -= position_;
  position_ = 0;
  const std::size_t count = source_->read(buffer_.data() + size_, buffer_.size() - size_);
  size_ += count;
  ended_ = size_ < buffer_.size();
  return count > 0;
}

std::string_view JsonReader::ahead() {
  if (size_ - position_ < kLookahead) refill();
  return {buffer_.data() + position_, size_ - position_};
}

char JsonReader::peek_past_space() {
  char next = take();
  while (next == ' ' || next == '\n' || next == '\r' || next == '\t') next = take();
  --position_;
  // A machine that goes down can leave zeros in place of a file's end.
  if (next == '\0') throw CutOff();
  return next;
}

void JsonReader::fail_here(std::string_view expected) const {
  fail(ErrorKind::kInvalidArgument, "{} is not a profile, or is damaged: expected {} at byte {}", file_, expected,
       dropped_ + position_);
}

void JsonReader::fail_to_find(char wanted) const { fail_here(fmt::format("'{}'", wanted)); }

void JsonReader::read_string(std::string& text) {
  require('"');
  // Nearly every string is short, whole in the buffer and free of escapes.
  const char* const start = buffer_.data() + position_;
  const char* const limit = buffer_.data() + size_;
  const char* stop = start;
  while (stop != limit && *stop != '"' && *stop != '\\') ++stop;
  text.assign(start, stop - start);
  position_ += stop - start;
  bool escaped = false;
  for (char next = take(); next != '"'; next = take()) {
    text += next;
    if (next != '\\') continue;
    text += take();
    escaped = true;
  }
  if (escaped) text = unescape(text).value_or(text);
}

void JsonReader::skip_string() {
  for (char next = take(); next != '"'; next = take()) {
    if (next == '\\') take();
  }
}

std::string JsonReader::string() {
  std::string text;
  read_string(text);
  return text;
}

std::string JsonReader::name() {
  // ONNX Runtime alone writes `"name" :"`. What it puts after the name marks the end, whatever the name holds.
  const bool as_ort_wrote_it = position_ >= 2 && buffer_.compare(position_ - 2, 3, " :\"") == 0;
  require('"');
  const std::string_view text = ahead();
  std::size_t end = as_ort_wrote_it ? text.substr(0, kLookahead).find(R"(","args" :)") : kNone;
  const bool verbatim = end != kNone && text.substr(0, end).find("\n{\"cat\"") == kNone;
  if (!verbatim) {
    end = find_closing_quote(text);
    if (end == kNone || !follows_a_value(text.substr(end + 1))) {
      end = text.find('"');
      while (end != kNone && !follows_a_value(text.substr(end + 1))) end = text.find('"', end + 1);
    }
  }
  if (end == kNone && ended_) throw CutOff();
  if (end == kNone) fail_here("the end of a name");
  position_ += end + 1;
  const std::string_view raw = text.substr(0, end);
  // In a name such as path\to\node, the backslashes escape nothing.
  const bool looks_escaped = raw.find("\\\"") != kNone || raw.find("\\\\") != kNone || raw.find("\\u") != kNone;
  if (verbatim && !looks_escaped) return std::string(raw);
  return unescape(raw).value_or(std::string(raw));
}

std::string_view JsonReader::bare_word() {
  const std::string_view text = ahead();
  const auto end = std::ranges::find_if(text, [](char c) {
    return c == ',' || c == '}' || c == ']' || c == '"' || static_cast<unsigned char>(c) <= ' ';
  });
  if (end == text.end() && ended_) throw CutOff();
  position_ += end - text.begin();
  return {text.begin(), end};
}

double JsonReader::number() {
  // Sums and squares of anything smaller stay finite.
  constexpr double kLargest = 1e30;
  const bool quoted = peek() == '"';
  if (quoted) ++position_;
  const std::string_view word = bare_word();
  double value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size() || !(std::abs(value) < kLargest)) fail_here("a number");
  if (quoted) require('"');
  return value;
}

std::string_view JsonReader::digits() {
  const bool quoted = peek() == '"';
  if (quoted) ++position_;
  const std::string_view word = bare_word();
  const auto is_digit = [](char c) { return (c >= '0' && c <= '9') || c == '-'; };
  if (word.empty() || !std::ranges::all_of(word, is_digit) || quoted != (buffer_[position_] == '"'))
    fail_here("an integer");
  if (quoted) ++position_;
  return word;
}

int JsonReader::integer() {
  const double value = number();
  if (value != std::trunc(value) || std::abs(value) > INT32_MAX) fail_here("an integer");
  return static_cast<int>(value);
}

bool JsonReader::boolean() {
  peek();
  const std::string_view word = bare_word();
  if (word != "true" && word != "false") fail_here("true or false");
  return word == "true";
}

void JsonReader::skip() {
  const char first = peek();
  if (first != '"' && first != '{' && first != '[') {
    if (bare_word().empty()) fail_here("a value");
    return;
  }
  std::int64_t depth = 0;
  do {
    const char next = take();
    if (next == '"') skip_string();
    if (next == '{' || next == '[') ++depth;
    if (next == '}' || next == ']') --depth;
  } while (depth > 0);
}

}  // namespace steppe::profiling
