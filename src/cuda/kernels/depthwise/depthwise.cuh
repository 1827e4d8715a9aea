// A depthwise convolution or a max pool over a tile in shared memory. The convolution before it may fill that tile, and
// the kernel may add up its results for a global pool.
#pragma once

#include "depthwise_tile.cuh"

namespace steppe {

/// A thread's weights, for each tap of its channels.
template <class Window, class Loader>
class FilterTaps {
 public:
  template <class Arguments>
  STEPPE_DEVICE FilterTaps(const Arguments& args, int position) {
#pragma unroll
    for (int tap = 0; tap < Window::kTapsY * Window::kTapsX; ++tap)
      evaluate<Loader>(args, 0, tap, position, weights_[tap]);
  }

  STEPPE_DEVICE float add(float total, float value, int tap, int lane) const {
    return tap == 0 ? value * weights_[tap][lane] : fmaf(value, weights_[tap][lane], total);
  }

 private:
  float weights_[Window::kTapsY * Window::kTapsX][DepthwiseLayout::kLanes] = {};
};

struct MaximumTaps {
  template <class Arguments>
  STEPPE_DEVICE MaximumTaps(const Arguments&, int) {}

  STEPPE_DEVICE float add(float total, float value, int tap, int) const {
    return tap == 0 ? value : max_or_nan(total, value);
  }
};

/// `Source` fills the inner tile, which has the bits `kPadding` outside the picture. With `kHasSums`, the epilogue
/// gives back what it stores.
template <class Window, class Source, class Taps, unsigned kPadding, bool kHasSums, class Epilogue, class Arguments>
class DepthwiseKernel {
 public:
  static STEPPE_DEVICE void run(const Arguments& args) {
    const DepthwiseProblem& p = args.problem;
    int image = block_in_order(args.control);
    const int first_chunk = take_remainder(image, p.chunk_blocks) * p.chunks_per_block;
    const int end_chunk = min(first_chunk + p.chunks_per_block, (p.channels + Layout::kChunk - 1) / Layout::kChunk);
    const int slot = take_remainder(image, p.tile_blocks);
#pragma unroll 1
    for (int number = slot; number < p.tiles; number += p.tile_blocks.value) {
      const auto tile = DepthwiseTile::at<Window>(p, image, number);
      if (number != slot) __syncthreads();
      Source::load_weights(p, first_chunk);
      if (tile.inside.size() < p.inner_tile[0] * p.inner_tile[1]) pad(p);
      if (number == slot) begin_kernel(args.control);
      Source::load_patch(args, tile);
#pragma unroll 1
      for (int chunk = first_chunk; chunk < end_chunk; ++chunk) {
        const int wanted = chunk * Layout::kGroupThreads + threadIdx.x % Layout::kGroupThreads;
        const int position = min(wanted, (p.channels - 1) / kLanes);
        const Taps taps(args, position);
        const auto columns = Epilogue::fetch_columns(args, image, position);
        cp_async_wait_all();
        __syncthreads();
        Source::fill(args, tile, chunk);
        __syncthreads();
        if (chunk + 1 < end_chunk) Source::load_weights(p, chunk + 1);
        float sums[kLanes] = {};
#pragma unroll 1
        for (int group = threadIdx.x / Layout::kGroupThreads; group < p.groups;
             group += blockDim.x / Layout::kGroupThreads) {
          if (position == wanted) take_group(args, tile, group, position, taps, columns, sums);
        }
        if constexpr (kHasSums) store_sums(p, image, slot, chunk, number == slot, sums);
      }
    }
    end_kernel(args.control);
  }

 private:
  using Layout = DepthwiseLayout;
  using Index = typename Arguments::Index;
  static constexpr int kLanes = Layout::kLanes;
  static constexpr int kHeight = Layout::kGroupHeight;
  static constexpr int kWidth = Layout::kGroupWidth;

  /// The pixels inside the picture are overwritten for each chunk, and the others stay.
  static STEPPE_DEVICE void pad(const DepthwiseProblem& p) {
    uint4* inner = reinterpret_cast<uint4*>(shared_memory() + Layout::kSumBytes);
    const int vectors = p.inner_tile[0] * p.inner_tile[1] * (Layout::kInnerPixelBytes / kVectorBytes);
#pragma unroll 4
    for (int i = threadIdx.x; i < vectors; i += blockDim.x) inner[i] = uint4{kPadding, kPadding, kPadding, kPadding};
  }

  static STEPPE_DEVICE void take_group(const Arguments& args, const DepthwiseTile& tile, int group, int position,
                                       const Taps& taps, const typename Epilogue::Columns& columns,
                                       float (&sums)[kLanes]) {
    const DepthwiseProblem& p = args.problem;
    const int across = take_remainder(group, p.groups_across) * kWidth;
    const int down = group * kHeight;
    const int y = tile.y + down;
    const int x = tile.x + across;
    if (y >= p.extents[0] || x >= p.extents[1]) return;
    Index lines[kHeight * kWidth];
    typename Epilogue::Cell cells[kHeight * kWidth];
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      lines[i] = static_cast<Index>(min(y + i / kWidth, p.extents[0] - 1)) * p.extents[1] +
                 min(x + i % kWidth, p.extents[1] - 1);
      cells[i] = Epilogue::fetch(args, tile.image, lines[i], position);
    }
    float totals[kHeight * kWidth][kLanes] = {};
    const int corner = down * Window::kStrideY * p.inner_tile[1] + across * Window::kStrideX;
    slide(shared_memory() + Layout::kSumBytes + corner * Layout::kInnerPixelBytes +
              threadIdx.x % Layout::kGroupThreads * sizeof sums,
          p.inner_tile[1] * Layout::kInnerPixelBytes, taps, totals);
#pragma unroll
    for (int i = 0; i < kHeight * kWidth; ++i) {
      const bool inside = y + i / kWidth < p.extents[0] && x + i % kWidth < p.extents[1];
      Epilogue::finish(args, tile.image, lines[i], position, columns, cells[i], totals[i], inside);
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        if (kHasSums && inside) sums[lane] += totals[i][lane];
      }
    }
  }

  /// Reads each pixel under a group's windows once.
  static STEPPE_DEVICE void slide(const char* corner, int row_bytes, const Taps& taps,
                                  float (&totals)[kHeight * kWidth][kLanes]) {
    constexpr int kRows = (kHeight - 1) * Window::kStrideY + (Window::kTapsY - 1) * Window::kDilationY + 1;
    constexpr int kColumns = (kWidth - 1) * Window::kStrideX + (Window::kTapsX - 1) * Window::kDilationX + 1;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      Vector<float, kLanes> pixels[kColumns];
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        pixels[column] = load<kLanes, false>(
            reinterpret_cast<const float*>(corner + row * row_bytes + column * Layout::kInnerPixelBytes));
      }
#pragma unroll
      for (int i = 0; i < kHeight; ++i) {
        const int reach = row - i * Window::kStrideY;
        if (reach < 0 || reach % Window::kDilationY != 0 || reach / Window::kDilationY >= Window::kTapsY) continue;
#pragma unroll
        for (int term = 0; term < Window::kTapsX * kWidth * kLanes; ++term) {
          const int lane = term % kLanes;
          const int j = term / kLanes % kWidth;
          const int tap = term / (kLanes * kWidth);
          float& total = totals[i * kWidth + j][lane];
          total = taps.add(total, pixels[j * Window::kStrideX + tap * Window::kDilationX][lane],
                           reach / Window::kDilationY * Window::kTapsX + tap, lane);
        }
      }
    }
  }

  /// A block adds its tiles up in its own slot, and clears its share of those that no block has.
  static STEPPE_DEVICE void store_sums(const DepthwiseProblem& p, int image, int slot, int chunk, bool is_first,
                                       const float (&sums)[kLanes]) {
    float* of_warps = reinterpret_cast<float*>(shared_memory());
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) {
      const float sum = sums[lane] + __shfl_xor_sync(~0U, sums[lane], Layout::kGroupThreads);
      if (threadIdx.x % kWarpSize < Layout::kGroupThreads)
        of_warps[threadIdx.x / kWarpSize * Layout::kChunk + threadIdx.x % kWarpSize * kLanes + lane] = sum;
    }
    __syncthreads();
    const int channel = chunk * Layout::kChunk + threadIdx.x;
    if (threadIdx.x >= Layout::kChunk || channel >= p.channels) return;
    float* slots = p.sums + static_cast<long long>(image) * p.slots * p.channels + channel;
    float& own = slots[static_cast<Index>(slot) * p.channels];
    float total = is_first ? 0.F : own;
#pragma unroll 4
    for (int i = threadIdx.x; i < blockDim.x; i += Layout::kChunk) total += of_warps[i];
    own = total;
#pragma unroll 1
    for (int other = slot + p.tile_blocks.value; is_first && other < p.slots; other += p.tile_blocks.value)
      slots[static_cast<Index>(other) * p.channels] = 0;
  }
};

}  // namespace steppe
