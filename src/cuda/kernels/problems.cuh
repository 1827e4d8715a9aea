// What the host tells each kind of kernel. Both sides compile this file.
#pragma once

namespace steppe {

/// Division by a multiplication: for 0 <= n < 2^31, n / value is (n + the high word of n * magic) >> shift.
struct Divisor {
  int value = 1;
  unsigned magic = 1;
  int shift = 0;
};

struct ElementProblem {
  long long threads = 0;
  /// Where a thread has two coordinates, the extent of the second.
  Divisor inner;
};

struct RowProblem {
  long long items = 0;
  int group = 1;  ///< The threads that share an item.
};

struct MatrixProblem {
  long long columns = 0;
  long long depth = 0;
  Divisor row_tiles;
  Divisor column_tiles;
};

/// The most candidates whose overlaps a suppression keeps in a table.
constexpr int kMostTabledBoxes = 8192;

struct SpecialProblem {
  char* scratch = nullptr;
  /// Where kernels keep the count that this one defines, and its symbol.
  long long* count = nullptr;
  int symbol = 0;
};

/// How the blocks of a cluster share a recurrent layer. Sizes are in vectors of 16 bytes.
struct RecurrenceLayout {
  static constexpr int kThreads = 256;
  /// The sequences of a cluster.
  static constexpr int kRows = 4;

  int width = 0;
  int blocks = 1;
  int units = (width + blocks - 1) / blocks;
  /// The threads that share a unit's sums.
  int slices = units >= kThreads ? 1 : units < kThreads / 16 ? 16 : kThreads / units;
  /// The 2 spread a unit's rows over all banks.
  int pitch = (units + 7) / 8 * 8 + 2;
  /// The shared memory before the weights.
  int fixed_vectors = 1 + 2 * units * blocks + slices * kRows * pitch;
};

struct AttentionProblem {
  /// Queries, keys and values.
  const void* bases[3] = {};
  long long row_strides[3] = {};
  int queries = 0;
  int keys = 0;
  Divisor query_tiles;
};

constexpr int kMaxInputStages = 16;
constexpr int kMaxWeightStages = 40;
/// For the barriers, and for aligning what follows them.
constexpr int kHopperSharedOverhead = 2048;

/// Pairs are {height, width}.
struct HopperProblem {
  const char* weights = nullptr;
  int columns = 0;
  int padded_columns = 0;
  Divisor group_columns;
  int group_channels = 0;
  int rows = 0;
  int extents[2] = {};  ///< Of the result.
  int strides[2] = {};
  int dilations[2] = {};
  int pads[2] = {};
  Divisor taps;
  Divisor taps_across;
  int taps_down = 0;
  int spans[2] = {};  ///< From the first tap to the last.

  int tiles = 0;
  /// For counted rows: each so many make `tiles_per_unit` tiles.
  Divisor unit_rows;
  int tiles_per_unit = 0;
  Divisor column_tiles;
  /// Boxed, the tiles down and across an image; otherwise its pixels.
  Divisor places[2];
  /// An item is what one stage of the input holds: a box that serves all taps, or else the pixels of one tap.
  int is_boxed = 0;
  int items = 0;
  int steps_per_item = 0;
  int tile_extents[2] = {};
  /// In sixteens of bytes of a box: from past the last tap of a line to the next line, and from tap to tap.
  int tap_shifts[2] = {};
  /// The rows of a tile from one line of pixels to the next.
  Divisor pitch;
  /// From each 8 rows of a tile to the next 8, in a stage.
  int octet_bytes = 0;

  int item_bytes = 0;
  int input_stage_bytes = 0;
  int input_stages = 0;
  int weight_stages = 0;
  int steps_per_weight_stage = 0;
  /// The stages, one for each item, hold all of a block's weights, which are then loaded once.
  int keeps_weights = 0;
  int log_splits = 0;
};

}  // namespace steppe
