// How Hopper's kernel divides a convolution. The choice is a pure function of the extents and the chip.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "ir/target.h"

namespace steppe::cuda {

/// Pairs are {height, width}. A product is a pointwise convolution over one line of pixels.
struct ConvShape {
  int element_bytes = 2;
  int row_bytes = 128;
  int chunks = 1;
  int columns = 0;  ///< Output channels.
  int groups = 1;
  /// What the epilogue reads and writes for each element.
  int epilogue_bytes = 2;
  std::array<int, 2> taps{1, 1};
  std::array<int, 2> strides{1, 1};
  std::array<int, 2> dilations{1, 1};
  std::int64_t batch = 1;
  std::array<std::int64_t, 2> extents{1, 1};  ///< Of the result.

  bool operator==(const ConvShape&) const = default;
  int tap_count() const { return taps[0] * taps[1]; }
  int span(int axis) const { return (taps.at(axis) - 1) * dilations.at(axis); }
  std::int64_t pixels() const { return batch * extents[0] * extents[1]; }
};

/// What is compiled into a variant.
struct HopperTile {
  int groups = 1;
  int slabs = 1;
  int columns = 32;

  int rows() const { return 64 * groups * slabs; }
  int sums() const { return slabs * columns / 2; }
  /// Only with the loading warps' registers do the others have enough.
  bool needs_spare_registers() const { return groups > 1 || sums() > 96; }
  int threads() const { return 128 * groups + (needs_spare_registers() ? 128 : 64); }
  int blocks_per_multiprocessor() const { return groups > 1 ? 1 : sums() <= 32 ? 3 : 2; }
  int registers() const { return groups > 1 ? 232 : needs_spare_registers() ? 216 : sums() <= 32 ? 96 : 168; }
};

/// A tile's pixels as a box of the input with a margin, which is loaded once for all taps.
struct Box {
  std::array<int, 2> tile{1, 1};
  std::array<int, 2> loaded{1, 1};
  /// The tile's rows from one line to the next: 8 if it is that wide, or else the loaded width.
  int pitch = 1;
  /// The pixels of the box from each 8 rows of the tile to the next 8.
  int octet_pixels = 8;
};

struct Division {
  int tile = 0;
  bool is_boxed = false;
  Box box;
  std::int64_t row_tiles = 0;
  int column_tiles = 0;
  int log_splits = 0;
  int blocks = 0;
  int item_bytes = 0;
  int input_stage_bytes = 0;
  int input_stages = 0;
  int weight_stages = 0;
  bool keeps_weights = false;
  int shared_bytes = 0;
};

/// The tiles worth compiling, which depend on the weight's shape alone.
std::vector<HopperTile> tiles_for(const ConvShape& shape);

/// The division that the cost model expects to be fastest, or with `forced` not negative, that one of all that fit.
Division divide(const ConvShape& shape, const std::vector<HopperTile>& tiles, const Target& target,
                std::int64_t forced);

/// `alone` with short rings, so that the blocks of other runs fit beside its own. The sums keep their order. A kernel
/// that fills the GPU by itself stays as it is.
Division leaving_room(const ConvShape& shape, const HopperTile& tile, const Target& target, const Division& alone);

/// The problem, the division and the cost model's terms, as `bench/fit_tiles.py` reads them from a trace.
std::string describe(const ConvShape& shape, const HopperTile& tile, const Division& division, const Target& target);

}  // namespace steppe::cuda
