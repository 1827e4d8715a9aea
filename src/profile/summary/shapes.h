// The text of a launch's shapes: "float[1,3,8,8] float[4,3,1,1] -> float[1,4,8,8]", or the outputs alone.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace steppe::profiling {

using Extents = std::vector<double>;

struct LaunchShapes {
  std::vector<Extents> inputs;
  std::vector<Extents> outputs;
};

LaunchShapes parse_shapes(std::string_view text);
double element_count(const Extents& extents);
/// "1x3x8x8".
std::string format_extents(const Extents& extents);
/// The arithmetic of a convolution or a matrix product; 0 for anything else, or if the shapes do not tell.
double count_flops(std::string_view op_type, const LaunchShapes& shapes);

}  // namespace steppe::profiling
