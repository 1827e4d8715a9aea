// The precision "auto": fp16, but for the nodes that have been seen to overflow float16.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "ir/target.h"
#include "plan/half_overflow.h"

namespace steppe {

/// What a session has given float32's range so far. It only grows.
struct Widening {
  /// How often it has grown.
  int step = 0;
  std::vector<Source> nodes;
  bool is_whole_model = false;

  void apply_to(Target& target) const;
};

/// Safe to use from several threads.
class AutoPrecision {
 public:
  explicit AutoPrecision(const Target& target) : is_on_(target.widens_on_overflow) {}

  /// Calls `attempt(widening)` until nothing overflows. In any other precision, an overflow is the caller's.
  template <class Attempt>
  auto until_in_range(const Attempt& attempt) {
    for (bool is_repeated = false;; is_repeated = true) {
      const Widening tried = current();
      try {
        auto result = attempt(tried);
        if (is_repeated) tell_once();
        return result;
      } catch (const HalfOverflow& overflow) {
        if (!is_on_ || tried.is_whole_model) throw;
        widen(tried, overflow);
      }
    }
  }

 private:
  Widening current() const;
  void widen(const Widening& tried, const HalfOverflow& overflow);
  void tell_once();

  const bool is_on_;
  mutable std::mutex mutex_;
  Widening widening_;
  bool has_told_ = false;
};

}  // namespace steppe
