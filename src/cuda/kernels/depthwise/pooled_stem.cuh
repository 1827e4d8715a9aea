// A stem and its max pool, whose windows slide over the convolution's results in registers.
#pragma once

#include "depthwise_tile.cuh"
#include "pooled_stem_layout.cuh"

namespace steppe {

/// `Config` has the `kLayout`, the operands' `kType`, and the bits `kPadding` that the pool finds outside the picture.
template <class Config, class Input, class Inner, class Epilogue, class Arguments>
class PooledStem {
 public:
  static STEPPE_DEVICE void run(const Arguments& args) {
    const DepthwiseProblem& p = args.problem;
    const int warp = threadIdx.x / kWarpSize;
    int image = block_in_order(args.control);
    const int chunk = take_remainder(image, p.chunk_blocks) * kChunksPerBlock + warp % kChunksPerBlock;
    const int x = take_remainder(image, p.tiles_across) * kTileWidth;
    const int y = take_remainder(image, p.tile_blocks) * p.tile[0];
    const int height = min(p.tile[0], p.extents[0] - y);
    const int across = warp / kChunksPerBlock * kStripWidth;
    PooledStem strip(args, image, chunk, x + across);
    begin_kernel(args.control);
    strip.columns_ = Inner::fetch_columns(args, 0, strip.position_);
    const Rectangle patch((y * kPoolStride - p.pads[0]) * kStrideY - p.x_pads[0],
                          (x * kPoolStride - p.pads[1]) * kStrideX - p.x_pads[1],
                          kFirstPatchHeight + (height - 1) * kPoolStride * kStrideY, kPatchWidth);
    load_stem_patch<Config::kType, Input, kPixelLanes>(args, image, patch, shared_memory());
    __syncthreads();
    if (x + across < p.extents[1]) strip.walk(shared_memory() + across * kPoolStride * kWindowBytes, y, y + height);
    end_kernel(args.control);
  }

 private:
  using Index = typename Arguments::Index;
  using Layout = PooledStemLayout;
  static constexpr int kPoolStride = Layout::kPoolStride, kMmasN = Layout::kMmasN;
  static constexpr int kStrideY = Config::kLayout.stride_y, kStrideX = Config::kLayout.stride_x;
  static constexpr int kMmasM = Config::kLayout.mmas_m(), kLanes = Config::kLayout.lanes();
  static constexpr int kSteps = Config::kLayout.steps(), kRowVectors = Config::kLayout.tap_row_vectors();
  static constexpr int kVectors = Config::kLayout.taps_y * kRowVectors;
  static constexpr int kLastVectorBytes = Config::kLayout.tap_row_bytes() - (kRowVectors - 1) * kVectorBytes;
  static constexpr int kChunksPerBlock = Config::kLayout.chunks_per_block();
  static constexpr int kStripWidth = Config::kLayout.strip_width(), kTileWidth = Config::kLayout.tile_width();
  static constexpr int kPixelLanes = Config::kLayout.pixel_lanes(), kPatchWidth = Config::kLayout.patch_width();
  static constexpr int kFirstPatchHeight = Config::kLayout.patch_height(1);
  static constexpr int kRowBytes = Config::kLayout.patch_row_bytes();
  /// From a window of the convolution to the next.
  static constexpr int kWindowBytes = kStrideX * Config::kLayout.pixel_bytes();
  /// Whether neighbouring windows of the pool share a row, and a column.
  static constexpr bool kSharesRow = Config::kLayout.pool_taps_y > kPoolStride;
  static constexpr bool kSharesColumn = Config::kLayout.pool_taps_x > kPoolStride;

  /// A thread's part of a row of the convolution: two neighbouring pixels of each instruction.
  using Row = float[2 * kMmasN][kLanes];

  STEPPE_DEVICE PooledStem(const Arguments& args, int image, int chunk, int x) : args_(args), image_(image), x_(x) {
    const int wanted = chunk * (kWarpSize / 4) + lane() / 4;
    position_ = min(wanted, (args.problem.channels - 1) / kLanes);
    has_channels_ = position_ == wanted;
    const uint4* weights = reinterpret_cast<const uint4*>(args.problem.weights) + chunk * kMmasM * kSteps * kWarpSize;
#pragma unroll
    for (int i = 0; i < kMmasM * kSteps; ++i) weights_[i] = weights[i * kWarpSize + lane()];
  }

  static STEPPE_DEVICE int lane() { return threadIdx.x % kWarpSize; }
  static STEPPE_DEVICE float padding() { return __uint_as_float(Config::kPadding); }

  /// Takes the result's rows from `y` to `end`. `corner` is the strip's first pixel in the patch.
  STEPPE_DEVICE void walk(const char* corner, int y, int end) const {
    const auto columns = Epilogue::fetch_columns(args_, image_, position_);
    const char* words = corner + lane() / 4 * kWindowBytes + lane() % 4 * 4;
    int inner_y = y * kPoolStride - args_.problem.pads[0];
    Row shared[1] = {};
    if constexpr (kSharesRow) convolve(words, inner_y, shared);
#pragma unroll 1
    for (; y < end; ++y) {
      Row rows[kPoolStride];
      convolve(words, inner_y, rows);
      Row greatest;
#pragma unroll
      for (int n = 0; n < 2 * kMmasN * kLanes; ++n) {
        const int i = n / kLanes, j = n % kLanes;
        greatest[i][j] = max_or_nan(rows[0][i][j], rows[1][i][j]);
        if (kSharesRow) greatest[i][j] = max_or_nan(greatest[i][j], shared[0][i][j]);
        shared[0][i][j] = rows[1][i][j];
      }
      pool_across(greatest, y, columns);
    }
  }

  /// The convolution's rows from `inner_y` on, after their maps. It moves `words` and `inner_y` past them.
  template <int kRows>
  STEPPE_DEVICE void convolve(const char*& words, int& inner_y, Row (&rows)[kRows]) const {
    float sums[kRows][kMmasN][kMmasM * 4] = {};
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int n = 0; n < kRows * kMmasN * kMmasM; ++n) {
        const int m = n % kMmasM, i = n / kMmasM % kMmasN, row = n / (kMmasM * kMmasN);
        const char* from = words + row * kStrideY * kRowBytes + i * Layout::kMmaN * kWindowBytes;
        const uint4& a = weights_[m * kSteps + step];
        mma_sync<Config::kType>(sums[row][i] + 4 * m, {a.x, a.y, a.z, a.w}, word(from, 2 * step),
                                word(from, 2 * step + 1));
      }
    }
#pragma unroll
    for (int n = 0; n < kRows * 2 * kMmasN; ++n) {
      const int i = n % (2 * kMmasN), row = n / (2 * kMmasN);
#pragma unroll
      for (int j = 0; j < kLanes; ++j) rows[row][i][j] = sums[row][i / 2][2 * j + i % 2];
      Inner::finish(args_, 0, 0, position_, columns_, {}, rows[row][i]);
    }
    if (inner_y < 0 || inner_y + kRows > args_.problem.inner_extents[0]) {
#pragma unroll
      for (int n = 0; n < kRows * 2 * kMmasN; ++n)
        pad_outside(rows[n / (2 * kMmasN)][n % (2 * kMmasN)], inner_y + n / (2 * kMmasN), 0);
    }
    words += kRows * kStrideY * kRowBytes;
    inner_y += kRows;
  }

  /// A thread's word of a window's vector. Past the last tap lie other pixels, which may be infinite.
  static STEPPE_DEVICE unsigned word(const char* words, int vector) {
    if (vector >= kVectors) return 0;
    const unsigned bits = *reinterpret_cast<const unsigned*>(words + vector / kRowVectors * kRowBytes +
                                                             vector % kRowVectors * kVectorBytes);
    if (vector % kRowVectors + 1 < kRowVectors) return bits;
    const int bytes = kLastVectorBytes - lane() % 4 * 4;
    return bits & (bytes >= 4 ? ~0U : bytes > 0 ? 0xFFFFU : 0U);
  }

  STEPPE_DEVICE void pad_outside(float (&values)[kLanes], int place, int axis) const {
    const bool is_outside = static_cast<unsigned>(place) >= static_cast<unsigned>(args_.problem.inner_extents[axis]);
#pragma unroll
    for (int j = 0; j < kLanes; ++j) values[j] = is_outside ? padding() : values[j];
  }

  /// A window has a thread's two pixels, and the next thread's first.
  STEPPE_DEVICE void pool_across(Row& row, int y, const typename Epilogue::Columns& columns) const {
    const DepthwiseProblem& p = args_.problem;
    const int place = lane() % 4;
#pragma unroll
    for (int i = 0; i < 2 * kMmasN; ++i)
      pad_outside(row[i], (x_ + place) * kPoolStride - p.pads[1] + i / 2 * Layout::kMmaN + i % 2, 1);
#pragma unroll
    for (int i = 0; i < kMmasN; ++i) {
      const int across = 4 * i + place;
      const Index line = static_cast<Index>(y) * p.extents[1] + min(x_ + across, p.extents[1] - 1);
      const auto cell = Epilogue::fetch(args_, image_, line, position_);
      float values[kLanes];
#pragma unroll
      for (int j = 0; j < kLanes; ++j) {
        values[j] = max_or_nan(row[2 * i][j], row[2 * i + 1][j]);
        if constexpr (kSharesColumn) {
          const float first = place == 0 ? row[2 * (i + 1 < kMmasN ? i + 1 : i)][j] : row[2 * i][j];
          values[j] = max_or_nan(values[j], __shfl_sync(~0U, first, lane() - place + (place + 1) % 4));
        }
      }
      Epilogue::finish(args_, image_, line, position_, columns, cell, values,
                       has_channels_ && across < kStripWidth && x_ + across < p.extents[1]);
    }
  }

  const Arguments& args_;
  int image_;
  /// The strip's first column of the result.
  int x_;
  int position_;
  bool has_channels_;
  uint4 weights_[kMmasM * kSteps];
  typename Inner::Columns columns_;
};

}  // namespace steppe
