// Tables that name the values of an enum, whatever their order.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

namespace steppe {

template <class Enum>
struct Spelling {
  Enum value;
  const char* text;
};

/// The table must have the value.
template <class Enum, std::size_t kCount>
const char* spell(const Spelling<Enum> (&table)[kCount], Enum value) {
  return std::ranges::find(table, value, &Spelling<Enum>::value)->text;
}

template <class Enum, std::size_t kCount>
std::optional<Enum> value_spelled(const Spelling<Enum> (&table)[kCount], std::string_view text) {
  const auto* found = std::ranges::find(table, text, &Spelling<Enum>::text);
  return found == std::end(table) ? std::nullopt : std::optional(found->value);
}

}  // namespace steppe
