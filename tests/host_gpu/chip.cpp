#include "chip.h"

#include <cstdlib>
#include <sstream>
#include <string>

namespace steppe::host_gpu {
namespace {

// The figures of a T4, an A100, an L4, an H100 and a B300, so that the cost model picks the tiles it would pick there.
constexpr Chip kKnown[] = {
    {"sm_75", 75, 40, 1024, 64 << 10, 0, 4 << 20},          {"sm_80", 80, 108, 2048, 164 << 10, 1024, 40 << 20},
    {"sm_89", 89, 58, 1536, 100 << 10, 1024, 48 << 20},     {"sm_90", 90, 132, 2048, 228 << 10, 1024, 50 << 20},
    {"sm_103", 103, 160, 2048, 228 << 10, 1024, 126 << 20},
};

std::vector<Chip> read_chips() {
  const char* setting = std::getenv("STEPPE_HOST_GPU");
  std::istringstream names(setting ? setting : "sm_90");
  std::vector<Chip> found;
  for (std::string name; std::getline(names, name, ',');) {
    const std::size_t colon = name.find(':');
    for (const Chip& chip : kKnown) {
      if (name.substr(0, colon) != chip.name) continue;
      found.push_back(chip);
      if (colon != std::string::npos) found.back().multiprocessors = std::stoi(name.substr(colon + 1));
    }
  }
  return found;
}

}  // namespace

const std::vector<Chip>& chips() {
  static const std::vector<Chip> all = read_chips();
  return all;
}

}  // namespace steppe::host_gpu
