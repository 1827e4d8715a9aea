// How the wgmma kernel divides a convolution: its tile, split-K and stages. The choice is a pure function of the
// extents and the card.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "cuda/card.h"
#include "cuda/kernels/matmul/sm90/sm90_layout.cuh"

namespace steppe::cuda::sm90 {

/// Pairs are {height, width}. A product has one tap, and one line of M pixels.
struct ProblemShape {
  int element_bytes = 2;
  int tile_k_bytes = 128;
  /// Of channels, each a tile's K. A volume has them once for each tap along its depth, and its planes are the batch.
  int chunks = 1;
  int n = 0;
  int groups = 1;
  /// What the epilogue reads and writes for each element.
  int epilogue_bytes = 2;
  std::array<int, 2> taps{1, 1};
  std::array<int, 2> strides{1, 1};
  std::array<int, 2> dilations{1, 1};
  /// M is only a bound, and the kernel reads the count that it depends on.
  bool is_counted = false;
  /// See `Sm90Tile`.
  bool gives_codes = false;
  bool promotes = false;
  /// See sm90_prologue.cuh.
  bool has_prologue = false;
  std::int64_t batch = 1;
  std::array<std::int64_t, 2> extents{1, 1};  ///< Of the result.

  bool operator==(const ProblemShape&) const = default;
  int lanes() const { return result_lanes(element_bytes, gives_codes); }
  int depth() const { return chunks * tap_count() * tile_k_bytes / element_bytes; }
  int tap_count() const { return taps[0] * taps[1]; }
  int span(int axis) const { return (taps.at(axis) - 1) * dilations.at(axis); }
  std::int64_t m() const { return batch * extents[0] * extents[1]; }
};

/// A tile's pixels as a rectangle of the input with a halo, which is one TMA box, loaded once for all taps.
struct Box {
  std::array<int, 2> tile{1, 1};
  std::array<int, 2> loaded{1, 1};
  /// The tile's rows from one line to the next: 8 if it is that wide, or else the loaded width.
  int pitch = 1;
  /// The pixels of the box from each 8 rows of the tile to the next 8.
  int stride_pixels = 8;
};

struct Schedule {
  int tile = 0;
  /// Otherwise TMA loads A in im2col mode.
  bool has_halo = false;
  Box box;
  std::int64_t tiles_m = 0;
  int tiles_n = 0;
  int log_split_k = 0;
  int log_band = 0;
  bool multicasts = false;
  int blocks = 0;
  int load_bytes = 0;
  int stage_bytes_a = 0;
  int stages_a = 0;
  int stages_b = 0;
  bool is_b_resident = false;
  int shared_bytes = 0;

  int split_k() const { return 1 << log_split_k; }
  /// Tiles, or with split-K their parts along K.
  std::int64_t work_items() const { return tiles_m * tiles_n * split_k(); }
  int steps_per_load(const ProblemShape& shape) const { return has_halo ? shape.tap_count() : 1; }
  /// The stages of A that a tile takes, over all of K.
  int loads(const ProblemShape& shape) const { return has_halo ? shape.chunks : shape.chunks * shape.tap_count(); }
};

/// The tiles worth compiling, which depend on the weight's shape alone.
std::vector<Sm90Tile> tiles_for(const ProblemShape& shape);

/// The schedule that the cost model expects to be fastest, or with `forced` not negative, that one of all that fit.
Schedule choose_schedule(const ProblemShape& shape, const std::vector<Sm90Tile>& tiles, const Card& card,
                         std::int64_t forced);

/// `alone` with few stages, so that the blocks of other runs fit beside its own. The sums keep their order. A kernel
/// that fills the GPU by itself stays as it is.
Schedule leaving_room(const ProblemShape& shape, const Sm90Tile& tile, const Card& card, const Schedule& alone);

}  // namespace steppe::cuda::sm90
