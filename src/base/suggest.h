// Guessing what a mistyped name was meant to be.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steppe/error.h"

namespace steppe {

/// A sentence to end a message with, `. Did you mean "image"?`, or nothing if none of `known` is close to `typed`.
STEPPE_API std::string did_you_mean(std::string_view typed, const std::vector<std::string>& known);

/// The same, from the `name` of each value in some lists.
template <class... Lists>
std::string did_you_mean_one_of(std::string_view typed, const Lists&... lists) {
  std::vector<std::string> known;
  for (const auto* list : {&lists...}) {
    for (const auto& value : *list) known.push_back(value.name);
  }
  return did_you_mean(typed, known);
}

}  // namespace steppe
