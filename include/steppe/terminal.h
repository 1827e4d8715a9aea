// Colour and progress on standard error. A pipe or a file gets neither.
#pragma once

#include <chrono>
#include <mutex>
#include <string>
#include <string_view>

#include "steppe/progress.h"

namespace steppe {

enum class Colour : char { kRed = '1', kYellow = '3', kCyan = '6' };

/// `text` for standard error: in colour if that is a terminal and $NO_COLOR is unset or empty.
STEPPE_API std::string coloured(std::string_view text, Colour colour);

/// A bar that shows while this lives, and leaves nothing behind. Of several at once, only the first shows.
class STEPPE_API ProgressLine {
 public:
  explicit ProgressLine(std::string label);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();

  /// Draws at most ten times a second, so that it may be called between timed runs. Any thread may call it.
  void advance_to(double share);

 private:
  std::string label_;
  bool is_shown_;
  std::mutex mutex_;
  std::chrono::steady_clock::time_point due_;
};

}  // namespace steppe
