// What the kernels that update and copy caches are told. Host and device both compile this file.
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

constexpr int kCopyThreads = 256;
constexpr int kCopiedAtOnce = 4;
constexpr int kMostCopies = 32;

/// Lengths count vectors.
struct CopyProblem {
  const void* from[kMostCopies] = {};
  void* to[kMostCopies] = {};
  /// Of each tensor.
  Int64 vectors = 0;
  /// Between the end of a row's copy and the start of the next.
  Int64 gap = 0;
  Divisor length;
};

}  // namespace steppe
