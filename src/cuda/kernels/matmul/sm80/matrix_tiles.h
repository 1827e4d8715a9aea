// How kernels/matrix.cuh divides a product. The choice is a pure function of the extents and the chip's properties.
#pragma once

#include <cstdint>
#include <vector>

#include "ir/target.h"

namespace steppe::cuda {

struct MatrixTile {
  int row_warps = 1;
  int column_warps = 1;
  int depth_warps = 1;
  int fragments = 2;
  int octets = 4;
  /// The blocks that a multiprocessor's registers must hold.
  int sharers = 4;

  int rows() const { return row_warps * fragments * 16; }
  int columns() const { return column_warps * octets * 8; }
  int threads() const { return 32 * row_warps * column_warps * depth_warps; }
  int stage_bytes() const { return (rows() + columns() + (depth_warps > 1 ? 1 : 0)) * 64 * depth_warps; }
  /// Copies run several steps ahead. Loads through registers cannot.
  int stages(const Target& target, bool copies) const;
};

struct MatrixShape {
  std::int64_t batch = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::int64_t depth = 0;
  int element_bytes = 4;
  bool uses_tensor_cores = false;

  std::int64_t blocks(const MatrixTile& tile) const;
};

/// The tiles worth compiling for a product of at most so many columns. `copies_both` if neither operand passes through
/// registers.
std::vector<MatrixTile> matrix_tiles_for(std::int64_t columns, bool uses_tensor_cores, bool copies_both,
                                         const Target& target);

/// The place in `tiles` of the one that the cost model expects to be fastest.
std::size_t choose_matrix_tile(const MatrixShape& shape, const std::vector<MatrixTile>& tiles, const Target& target);

/// What a block asks for. A kernel that starts while the one before still runs has its blocks put wherever there is
/// room first, several to a multiprocessor while others get none. Asking for more than it needs spreads them evenly.
int matrix_shared_bytes(const MatrixShape& shape, const MatrixTile& tile, const Target& target, bool copies);

}  // namespace steppe::cuda
