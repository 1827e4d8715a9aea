#include "profile/summary/shapes.h"

#include <fmt/core.h>

#include <charconv>

#include "profile/summary/operators.h"

namespace steppe::profiling {

LaunchShapes parse_shapes(std::string_view text) {
  LaunchShapes shapes;
  const std::size_t arrow = text.find("->");
  const char* const end = text.data() + text.size();
  for (std::size_t at = text.find('['); at != std::string_view::npos; at = text.find('[', at + 1)) {
    Extents& extents = (arrow != std::string_view::npos && at < arrow ? shapes.inputs : shapes.outputs).emplace_back();
    for (const char* next = text.data() + at; next != end && (*next == '[' || *next == ',');) {
      double extent = 0;
      const auto [stop, error] = std::from_chars(next + 1, end, extent);
      if (error != std::errc()) break;
      extents.push_back(extent);
      next = stop;
    }
  }
  return shapes;
}

double element_count(const Extents& extents) {
  double count = 1;
  for (const double extent : extents) count *= extent;
  return count;
}

std::string format_extents(const Extents& extents) {
  std::string text;
  for (const double extent : extents) text += fmt::format("{}{}", text.empty() ? "" : "x", extent);
  return text.empty() ? "scalar" : text;
}

double count_flops(std::string_view op_type, const LaunchShapes& shapes) {
  if (shapes.inputs.empty() || shapes.inputs[0].empty() || shapes.outputs.empty()) return 0;
  const std::string_view family = family_of(op_type);
  if (family == "MatMul") return 2 * element_count(shapes.outputs[0]) * shapes.inputs[0].back();
  // Weights that the engine has packed are missing from the list.
  if (shapes.inputs.size() < 2 || shapes.inputs[1].size() < 3 || shapes.inputs[1][0] <= 0) return 0;
  const double taps = element_count(shapes.inputs[1]) / shapes.inputs[1][0];
  if (family == "Conv") return 2 * element_count(shapes.outputs[0]) * taps;
  return family == "ConvTranspose" ? 2 * element_count(shapes.inputs[0]) * taps : 0;
}

}  // namespace steppe::profiling
