// What an element kernel is told. Host and device both compile this file.
#pragma once

#include "launch.cuh"

namespace steppe {

struct ElementProblem {
  long long threads = 0;
  /// Where a thread has two coordinates, the extent of the second.
  Divisor inner;
};

}  // namespace steppe
