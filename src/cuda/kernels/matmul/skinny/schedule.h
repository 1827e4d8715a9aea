// The skinny kernel's variants, and the choice of a tile and of its stages in each run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cuda/card.h"
#include "cuda/kernels/matmul/skinny/skinny_layout.cuh"

namespace steppe::cuda::skinny {

/// What is compiled in.
struct Variant {
  int mmas_m = 1;
  int panels = 1;
  int stages = 4;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 4;

  int tile_m() const { return 16 * mmas_m; }
  int tile_n(int log_warps_k) const { return kSkinnyWarps * panels * kPanelColumns >> log_warps_k; }
};

/// The largest tile first.
std::vector<Variant> variants_for(const SkinnyFormat& format, const Dim& rows, const Card& card);

struct Extents {
  SkinnyFormat format;
  std::int64_t m = 0;
  int k = 0;
  /// Of each product.
  std::span<const int> columns;
  bool normalizes = false;
};

struct Schedule {
  int variant = 0;
  std::int64_t blocks = 0;
  int shared_bytes = 0;
  /// All but the addresses, and what describes the weights.
  SkinnyProblem problem;
};

/// `forced` counts round the schedules that fit, unless it is negative.
Schedule choose_schedule(const Extents& extents, std::span<const Variant> variants, const Card& card,
                         std::int64_t forced);

}  // namespace steppe::cuda::skinny
