// Guessing what a mistyped name was meant to be.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "steppe/text.h"

namespace steppe {

/// `did_you_mean`, from the `name` of each value in some lists.
template <class... Lists>
std::string did_you_mean_one_of(std::string_view typed, const Lists&... lists) {
  std::vector<std::string> known;
  for (const auto* list : {&lists...}) {
    for (const auto& value : *list) known.push_back(value.name);
  }
  return did_you_mean(typed, known);
}

}  // namespace steppe
