#pragma once

#include <optional>
#include <string>
#include <utility>

#include "ir/graph.h"
#include "steppe/error.h"

namespace steppe {

/// The failure of a run in which a float32 value was too large for the float16 that it was narrowed to.
class HalfOverflow : public Error {
 public:
  HalfOverflow(const std::string& message, std::optional<Source> at)
      : Error(ErrorKind::kRunFailed, message), node(std::move(at)) {}

  std::optional<Source> node;
};

}  // namespace steppe
