#pragma once

#include <cstdint>
#include <variant>

namespace steppe {

/// A plan's answer to inputs that it was not made for. It is no error: the session finds or makes another plan.
struct Replan {
  enum class Reason : std::uint8_t {
    kGuardMiss,        ///< A guard saw a value other than the one that the plan was built for.
    kUnequalExtents,   ///< Input axes that share a name have different extents.
    kIrregularShapes,  ///< A check marked `is_assumption` failed.
    kWideIndices,      ///< A tensor is too large for 32-bit indices.
  };
  Reason reason = Reason::kGuardMiss;
  /// For kGuardMiss: the guard's ordinal, and the value that it saw.
  int guard = 0;
  std::int64_t value = 0;
};

/// A result, or the reason why it takes another plan to get it.
template <class Result>
using OrReplan = std::variant<Result, Replan>;

}  // namespace steppe
