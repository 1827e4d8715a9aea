// How the depthwise kernel divides its work. The choice is a pure function of the extents and the card.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "cuda/card.h"
#include "cuda/kernels/depthwise/depthwise_layout.cuh"

namespace steppe::cuda::depthwise {

/// {height, width}
using Pair = std::array<int, 2>;

struct WindowShape {
  Pair taps{1, 1};
  Pair strides{1, 1};
  Pair dilations{1, 1};

  static WindowShape of(const prim::Window& window);
  bool operator==(const WindowShape&) const = default;
  int tap_count() const { return taps[0] * taps[1]; }
  /// The pixels under `count` neighbouring windows.
  int reach(int axis, int count) const {
    return (count - 1) * strides.at(axis) + (taps.at(axis) - 1) * dilations.at(axis) + 1;
  }
};

struct ProblemShape {
  WindowShape window;
  int channels = 0;
  /// Of the tensors between layers.
  int element_bytes = 4;
  /// The convolution before the windows. Without one, `operand` is null.
  const OperandTraits* operand = nullptr;
  WindowShape conv;
  int x_channels = 0;
  std::int64_t batch = 1;
  Pair extents{1, 1};
  Pair inner_extents{1, 1};
  /// For each image's sums, or 0 without those.
  std::int64_t slots = 0;

  bool operator==(const ProblemShape&) const = default;
  bool is_stem() const { return conv.tap_count() > 1; }
  int chunks() const { return (channels + DepthwiseLayout::kChunk - 1) / DepthwiseLayout::kChunk; }
  /// The channels of x that a thread loads together.
  int x_lanes() const { return is_stem() ? DepthwiseLayout::kStemChannels : operand->lanes(); }
  /// The instructions along K for one row of the convolution's taps.
  int steps() const;
  int vectors() const { return is_stem() ? 1 : steps() * kMmaKBytes / kVectorBytes; }
  int patch_pixel_bytes() const;
  int chunk_weight_bytes() const { return conv.taps[0] * steps() * DepthwiseLayout::kStepBytes; }
};

struct Schedule {
  Pair tile{};
  Pair inner_tile{};
  int threads = 0;
  int tiles_across = 0;
  std::int64_t tiles = 0;
  std::int64_t tile_blocks = 0;
  int chunk_blocks = 0;
  int chunks_per_block = 0;
  int weights_offset = 0;
  int patch_offset = 0;
  int shared_bytes = 0;
  /// What the cost model expects the launch to take.
  double clocks = 0;

  int groups_across() const { return tile[1] / DepthwiseLayout::kGroupWidth; }
  int groups() const { return tile[0] / DepthwiseLayout::kGroupHeight * groups_across(); }
};

/// The schedule that the cost model expects to be fastest, or with `forced` not negative, that one of all that fit.
std::optional<Schedule> choose_schedule(const ProblemShape& shape, const Card& card, std::int64_t forced);

/// Whether the kernel is expected to beat a kernel for each layer, over these sizes of one problem. It saves a launch
/// and a trip through memory, but convolves each tile's halo again. With $STEPPE_TILE, it only has to fit.
bool repays_fusion(const std::vector<ProblemShape>& samples, const Card& card);

}  // namespace steppe::cuda::depthwise
