// Which 8-bit values of a program lie in packed words. Generated code converts and stores those a word at a time.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/program.h"

namespace steppe::cuda {

/// Whether it converts a float32 to an 8-bit code.
bool encodes(const Instruction& instruction);

class PackedCodes {
 public:
  static constexpr int kCodesPerWord = 4;

  /// A byte of the vector `vN`, which is a load or up to four neighbouring conversions.
  struct Place {
    Register vector = 0;
    int lane = 0;

    bool operator==(const Place&) const = default;
  };

  explicit PackedCodes(const Program& program);

  std::optional<Place> place_of(Register value) const { return places_[value]; }
  /// The conversions that fill the vector of the one at `first`.
  int count_from(Register first) const;
  /// If the values are whole words in order: the first byte of each.
  std::vector<Place> as_words(std::span<const Register> values) const;

 private:
  std::vector<std::optional<Place>> places_;
};

}  // namespace steppe::cuda
