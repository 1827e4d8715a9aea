#pragma once

#include <map>
#include <string>

#include "steppe/profile.h"

namespace steppe::profiling {

/// Replaces names by "#1", "#2" and so on. A hash would not do: names are easy to guess, and a hash confirms a guess.
class Anonymizer {
 public:
  /// Keeps every index. Equal names get equal numbers in all the profiles that pass through.
  Profile anonymize(Profile profile);

 private:
  void replace_name(std::string& name);

  std::map<std::string, int> numbers_;
};

}  // namespace steppe::profiling
