// Where a tile of the depthwise kernel lies, and the two ways to fill its inner tile.
#pragma once

#include "depthwise_layout.cuh"
#include "prelude.cuh"

namespace steppe {

template <int kTapsDown, int kTapsAcross, int kStrideDown, int kStrideAcross, int kDilationDown, int kDilationAcross>
struct WindowConfig {
  static constexpr int kTapsY = kTapsDown, kTapsX = kTapsAcross;
  static constexpr int kStrideY = kStrideDown, kStrideX = kStrideAcross;
  static constexpr int kDilationY = kDilationDown, kDilationX = kDilationAcross;
};

/// Pixels of a picture, numbered row by row. They fit in shared memory, so 20 bits of a reciprocal divide exactly.
struct Rectangle {
  int y;
  int x;
  int height;
  int width;
  unsigned reciprocal;

  STEPPE_DEVICE Rectangle(int y, int x, int height, int width)
      : y(y), x(x), height(height), width(width), reciprocal((1U << 20) / max(width, 1) + 1) {}
  STEPPE_DEVICE int size() const { return height * width; }
  STEPPE_DEVICE int row_of(int pixel) const { return pixel * reciprocal >> 20; }
  STEPPE_DEVICE int column_of(int pixel) const { return pixel - row_of(pixel) * width; }
};

struct DepthwiseTile {
  int image;
  /// The first pixel of the result.
  int y;
  int x;
  /// The part of the inner tile that lies inside the picture, and where that starts in shared memory.
  Rectangle inside;
  int inside_offset;

  template <class Window>
  static STEPPE_DEVICE DepthwiseTile at(const DepthwiseProblem& p, int image, int number) {
    const int x = take_remainder(number, p.tiles_across) * p.tile[1];
    const int y = number * p.tile[0];
    const int top = y * Window::kStrideY - p.pads[0];
    const int left = x * Window::kStrideX - p.pads[1];
    const Rectangle inside(max(top, 0), max(left, 0),
                           max(min(top + p.inner_tile[0], p.inner_extents[0]) - max(top, 0), 0),
                           max(min(left + p.inner_tile[1], p.inner_extents[1]) - max(left, 0), 0));
    const int skipped = inside.size() > 0 ? (inside.y - top) * p.inner_tile[1] + inside.x - left : 0;
    return {image, y, x, inside, DepthwiseLayout::kSumBytes + skipped * DepthwiseLayout::kInnerPixelBytes};
  }

  STEPPE_DEVICE char* inner_pixel(const DepthwiseProblem& p, int pixel) const {
    return shared_memory() + inside_offset +
           (inside.row_of(pixel) * p.inner_tile[1] + inside.column_of(pixel)) * DepthwiseLayout::kInnerPixelBytes;
  }
};

STEPPE_DEVICE void store_four(char* to, const float* values) {
  *reinterpret_cast<uint4*>(to) = uint4{__float_as_uint(values[0]), __float_as_uint(values[1]),
                                        __float_as_uint(values[2]), __float_as_uint(values[3])};
}

/// Takes a thread's items from `first` on, a block apart. Past `count` it repeats the first, since the compiler would
/// move each load down into a branch, and wait for them one by one.
template <class Input, int kBatch, class Arguments, class Locate, class Take>
STEPPE_DEVICE void load_batch(const Arguments& args, int image, int first, int count, Locate locate, Take take) {
  typename Input::Columns columns[kBatch];
  typename Input::Cell cells[kBatch];
  typename Arguments::Index lines[kBatch];
  int positions[kBatch];
  int items[kBatch];
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    const int item = first + i * static_cast<int>(blockDim.x);
    items[i] = item < count ? item : first;
    locate(items[i], lines[i], positions[i]);
    columns[i] = Input::fetch_columns(args, image, positions[i]);
    cells[i] = Input::fetch(args, image, lines[i], positions[i]);
  }
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    float values[Input::kLanes] = {};
    Input::finish(args, image, lines[i], positions[i], columns[i], cells[i], values);
    take(items[i], values);
  }
}

/// Shares `count` vectors of `Input` among the block. `locate` gives an item's line and position, and `take` gets the
/// item and its values.
template <class Input, class Arguments, class Locate, class Take>
STEPPE_DEVICE void load_vectors(const Arguments& args, int image, int count, Locate locate, Take take) {
  using Layout = DepthwiseLayout;
  const int threads = blockDim.x;
  const int lane = threadIdx.x % kWarpSize;
  int first = threadIdx.x;
#pragma unroll 1
  for (; first - lane + Layout::kShortBatch * threads < count; first += Layout::kLongBatch * threads)
    load_batch<Input, Layout::kLongBatch>(args, image, first, count, locate, take);
  if (first < count) load_batch<Input, Layout::kShortBatch>(args, image, first, count, locate, take);
}

/// Readies `Input`'s values for the tensor cores. Those from `lanes` on become zero.
template <OperandType kType, class Input, class Arguments>
STEPPE_DEVICE void make_operands(const Arguments& args, float (&values)[Input::kLanes], int lanes) {
#pragma unroll
  for (int lane = 0; lane < Input::kLanes; ++lane) {
    if (lanes <= (Input::kHasWholeVectors ? 0 : lane)) values[lane] = 0;
    if constexpr (kType == OperandType::kTf32) values[lane] = math::round_tf32(values[lane]);
  }
  if (Input::kOverflow >= 0 && overflows_float16(values)) report(args.control, Input::kOverflow);
}

/// Stores `kPixelLanes` channels of each pixel of a stem's patch, with zeros outside the picture.
template <OperandType kType, class Input, int kPixelLanes, class Arguments>
STEPPE_DEVICE void load_stem_patch(const Arguments& args, int image, const Rectangle& patch, char* memory) {
  using Index = typename Arguments::Index;
  using Element = typename ElementOf<kType>::Type;
  const DepthwiseProblem& p = args.problem;
  const auto store_pixel = [&](int pixel, const float(&values)[Input::kLanes]) {
    Element* to = reinterpret_cast<Element*>(memory) + pixel * kPixelLanes;
    if constexpr (kPixelLanes == Input::kLanes) {
      store(to, values);
    } else {
#pragma unroll
      for (int lane = 0; lane < kPixelLanes; ++lane) store(to + lane, {values[lane]});
    }
  };
  // An empty picture has no pixel to load, but its padding may still hold windows.
  if (p.x_extents[0] == 0 || p.x_extents[1] == 0) {
#pragma unroll 1
    for (int pixel = threadIdx.x; pixel < patch.size(); pixel += blockDim.x) store_pixel(pixel, {});
    return;
  }
  load_vectors<Input>(
      args, image, patch.size(),
      [&](int pixel, Index& line, int& position) {
        position = 0;
        line = static_cast<Index>(min(max(patch.y + patch.row_of(pixel), 0), p.x_extents[0] - 1)) * p.x_extents[1] +
               min(max(patch.x + patch.column_of(pixel), 0), p.x_extents[1] - 1);
      },
      [&](int pixel, float(&values)[Input::kLanes]) {
        const int y = patch.y + patch.row_of(pixel);
        const int x = patch.x + patch.column_of(pixel);
        const bool is_inside = y >= 0 && y < p.x_extents[0] && x >= 0 && x < p.x_extents[1];
        make_operands<kType, Input>(args, values, is_inside ? p.x_channels : 0);
        store_pixel(pixel, values);
      });
}

/// The windows slide over x itself.
template <class Input>
struct CopiedInner {
  static STEPPE_DEVICE void load_weights(const DepthwiseProblem&, int) {}
  template <class Arguments>
  static STEPPE_DEVICE void load_patch(const Arguments&, const DepthwiseTile&) {}

  template <class Arguments>
  static STEPPE_DEVICE void fill(const Arguments& args, const DepthwiseTile& tile, int chunk) {
    using Index = typename Arguments::Index;
    constexpr int kLanes = Input::kLanes;
    constexpr int kVectors = DepthwiseLayout::kChunk / kLanes;
    const DepthwiseProblem& p = args.problem;
    const Rectangle& inside = tile.inside;
    const int vector = threadIdx.x % kVectors;
    const int own_position = min(chunk * kVectors + vector, (p.channels - 1) / kLanes);
    load_vectors<Input>(
        args, tile.image, inside.size() * kVectors,
        [&](int item, Index& line, int& position) {
          const int pixel = static_cast<unsigned>(item) / kVectors;
          line = static_cast<Index>(inside.y + inside.row_of(pixel)) * p.inner_extents[1] + inside.x +
                 inside.column_of(pixel);
          position = own_position;
        },
        [&](int item, const float(&values)[kLanes]) {
          char* to = tile.inner_pixel(p, static_cast<unsigned>(item) / kVectors) + vector * sizeof values;
#pragma unroll
          for (int lane = 0; lane < kLanes; lane += 4) store_four(to + lane * sizeof(float), values + lane);
        });
  }
};

/// The windows slide over the maps `Inner` of a convolution of x, by mma.sync. It is pointwise, or else a stem.
template <OperandType kType, class Window, class Input, class Inner>
struct ConvolvedInner {
  using Layout = DepthwiseLayout;
  using Element = typename ElementOf<kType>::Type;
  static constexpr bool kIsStem = Window::kTapsY * Window::kTapsX > 1;
  static constexpr int kLanes = Input::kLanes;
  static constexpr int kVectorSize = kLanes * sizeof(Element);
  /// A stem's row of taps, and the same in whole instructions.
  static constexpr int kRowBytes = Window::kTapsX * kVectorSize;
  static constexpr int kStemSteps = (kRowBytes + kMmaKBytes - 1) / kMmaKBytes;
  static constexpr int kPaddedTaps = kIsStem ? kStemSteps * kMmaKBytes / kVectorSize : 1;

  static STEPPE_DEVICE void load_weights(const DepthwiseProblem& p, int chunk) {
    const int bytes = Window::kTapsY * p.steps * Layout::kStepBytes;
    const char* from = p.weights + static_cast<long long>(chunk) * bytes;
#pragma unroll 4
    for (int at = threadIdx.x * kVectorBytes; at < bytes; at += blockDim.x * kVectorBytes)
      cp_async(shared_memory() + p.weights_offset + at, from + at, true);
  }

  template <class Arguments>
  static STEPPE_DEVICE void load_patch(const Arguments& args, const DepthwiseTile& tile) {
    using Index = typename Arguments::Index;
    const DepthwiseProblem& p = args.problem;
    if (tile.inside.size() == 0) return;
    const Rectangle patch = patch_of(p, tile.inside);
    char* memory = shared_memory() + p.patch_offset;
    if constexpr (kIsStem) {
      load_stem_patch<kType, Input, kLanes>(args, tile.image, patch, memory);
    } else {
      load_vectors<Input>(
          args, tile.image, patch.size() * p.vectors.value,
          [&](int item, Index& line, int& position) {
            position = min(take_remainder(item, p.vectors), (p.x_channels - 1) / kLanes);
            line = static_cast<Index>(patch.y + patch.row_of(item)) * p.x_extents[1] + patch.x + patch.column_of(item);
          },
          [&](int item, float(&values)[kLanes]) {
            const int vector = take_remainder(item, p.vectors);
            make_operands<kType, Input>(args, values, p.x_channels - vector * kLanes);
            store(reinterpret_cast<Element*>(memory + item * p.patch_pixel_bytes + vector * kVectorSize), values);
          });
    }
  }

  /// A warp takes two instructions' pixels at a time, which share the loads of the weights.
  template <class Arguments>
  static STEPPE_DEVICE void fill(const Arguments& args, const DepthwiseTile& tile, int chunk) {
    const DepthwiseProblem& p = args.problem;
    const Rectangle& inside = tile.inside;
    const int lane = threadIdx.x % kWarpSize;
    const int position = min(chunk * 4 + lane % 4, (p.channels - 1) / Layout::kProductLanes);
    const auto columns = Inner::fetch_columns(args, 0, position);
    const int apart = blockDim.x / kWarpSize * Layout::kMmaM;
#pragma unroll 1
    for (int first = threadIdx.x / kWarpSize * Layout::kMmaM; first < inside.size(); first += 2 * apart) {
      float sums[2][16] = {};
      if (first + apart < inside.size()) {
        multiply<2>(p, inside, first, apart, sums);
      } else {
        multiply<1>(p, inside, first, apart, sums);
      }
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        const int pixel = first + row / 2 * apart + row % 2 * 8 + lane / 4;
        if (pixel >= inside.size()) break;
        float values[Layout::kProductLanes];
#pragma unroll
        for (int i = 0; i < Layout::kProductLanes; ++i) values[i] = sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
        Inner::finish(args, 0, 0, position, columns, {}, values);
        char* to = tile.inner_pixel(p, pixel) + lane % 4 * sizeof values;
        store_four(to, values);
        store_four(to + kVectorBytes, values + 4);
      }
    }
  }

 private:
  static STEPPE_DEVICE int patch_width(const Rectangle& inside) {
    return (inside.width - 1) * Window::kStrideX + kPaddedTaps;
  }

  static STEPPE_DEVICE Rectangle patch_of(const DepthwiseProblem& p, const Rectangle& inside) {
    if constexpr (!kIsStem) return inside;
    return {inside.y * Window::kStrideY - p.x_pads[0], inside.x * Window::kStrideX - p.x_pads[1],
            (inside.height - 1) * Window::kStrideY + Window::kTapsY, patch_width(inside)};
  }

  template <int kMmas>
  static STEPPE_DEVICE void multiply(const DepthwiseProblem& p, const Rectangle& inside, int first, int apart,
                                     float (&sums)[2][16]) {
    const int lane = threadIdx.x % kWarpSize;
    const int width = patch_width(inside);
    const char* rows[kMmas];
#pragma unroll
    for (int m = 0; m < kMmas; ++m) {
      int pixel = min(first + m * apart + lane % Layout::kMmaM, inside.size() - 1);
      if (kIsStem) pixel = inside.row_of(pixel) * Window::kStrideY * width + inside.column_of(pixel) * Window::kStrideX;
      rows[m] = shared_memory() + p.patch_offset + pixel * p.patch_pixel_bytes + lane / Layout::kMmaM * kVectorBytes;
    }
    const uint4* weights = reinterpret_cast<const uint4*>(shared_memory() + p.weights_offset) + lane;
    const auto step = [&](int offset, int bytes) {
      const uint4 low = weights[0];
      const uint4 high = weights[kWarpSize];
      weights += 2 * kWarpSize;
#pragma unroll
      for (int m = 0; m < kMmas; ++m) {
        unsigned a[4];
        ldmatrix(a, rows[m] + offset);
        // Past the last tap lie other pixels. Their weights are zero, but they may be infinite.
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if ((i / 2 + 1) * kVectorBytes > bytes && i / 2 * kVectorBytes + lane % 4 * 4 >= bytes) a[i] = 0;
        }
        mma_sync<kType>(sums[m], a, low.x, low.y);
        mma_sync<kType>(sums[m] + 4, a, low.z, low.w);
        mma_sync<kType>(sums[m] + 8, a, high.x, high.y);
        mma_sync<kType>(sums[m] + 12, a, high.z, high.w);
      }
    };
    if constexpr (kIsStem) {
#pragma unroll 1
      for (int tap = 0; tap < Window::kTapsY; ++tap) {
#pragma unroll
        for (int i = 0; i < kStemSteps; ++i)
          step(tap * width * kVectorSize + i * kMmaKBytes, kRowBytes - i * kMmaKBytes);
      }
    } else {
#pragma unroll 2
      for (int i = 0; i < p.steps; ++i) step(i * kMmaKBytes, kMmaKBytes);
    }
  }
};

}  // namespace steppe
