// What the kernel that updates caches is told. Host and device both compile this file.
#pragma once

#include "launch.cuh"

namespace steppe {

constexpr int kCacheThreads = 128;
constexpr int kMostCacheParts = 3;

/// One tensor, as [outer, places, inner, vectors]. Its threads take `span` places at a time.
struct CachePart {
  Int64 threads = 0;
  int first_block = 0;
  int places = 0;
  /// In place, only the fresh places are written, and those after them up to `cleared_end`.
  int is_in_place = 0;
  int is_circular = 0;
  int fresh = 0;
  int cleared_end = 0;
  Divisor span;
  Divisor inner;
  Divisor vectors;
};

struct CacheProblem {
  CachePart parts[kMostCacheParts];
};

}  // namespace steppe
