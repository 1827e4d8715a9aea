#include "base/suggest.h"

#include <algorithm>
#include <cctype>

#include "base/fail.h"

namespace steppe {
namespace {

/// Comparing takes the product of two lengths, and nobody types a longer name.
constexpr std::size_t kLongestTypedName = 200;
constexpr std::size_t kShortestBeginning = 3;

/// In lower case, and without a flag's dashes, which would make any two flags look alike.
std::string essence_of(std::string_view name) {
  std::string essence(name.substr(std::min(name.find_first_not_of('-'), name.size())));
  for (char& letter : essence) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return essence;
}

/// The fewest letters to add, drop or replace, or pairs of neighbours to swap.
std::size_t edits_between(const std::string& a, const std::string& b) {
  std::vector<std::vector<std::size_t>> edits(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      std::size_t& fewest = edits[i][j] = std::max(i, j);
      if (i == 0 || j == 0) continue;
      fewest = std::min({edits[i - 1][j] + 1, edits[i][j - 1] + 1, edits[i - 1][j - 1] + (a[i - 1] != b[j - 1])});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1])
        fewest = std::min(fewest, edits[i - 2][j - 2] + 1);
    }
  }
  return edits[a.size()][b.size()];
}

}  // namespace

std::string did_you_mean(std::string_view typed, const std::vector<std::string>& known) {
  const std::string given = essence_of(typed);
  const std::string* closest = nullptr;
  std::size_t fewest = SIZE_MAX;
  for (const std::string& name : known) {
    if (std::max(name.size(), typed.size()) > kLongestTypedName) continue;
    const std::string meant = essence_of(name);
    const std::size_t edits = edits_between(given, meant);
    // Exporters add endings that are easy to leave off, as in "input:0" and "input.1".
    const bool shares_beginning = std::min(given.size(), meant.size()) >= kShortestBeginning &&
                                  (meant.starts_with(given) || given.starts_with(meant));
    if (edits >= fewest || (edits > std::max(given.size(), meant.size()) / 3 && !shares_beginning)) continue;
    closest = &name;
    fewest = edits;
  }
  return closest == nullptr ? "" : fmt::format(". Did you mean {}?", quote(*closest));
}

}  // namespace steppe
