#include "cuda/kernels/depthwise/schedule.h"

#include <algorithm>
#include <cmath>

#include "base/switches.h"
#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda::depthwise {
namespace {

using Layout = DepthwiseLayout;

/// A thread has 128 registers.
constexpr int kThreadsPerSm = 512;
constexpr std::array kTileHeights{2, 4, 8, 16};
constexpr std::array kTileWidths{4, 8, 16, 32};

// The cost model counts a multiprocessor's clocks. Its figures are estimates from the instructions, and are not fitted.
constexpr double kIssuedPerClock = 4;
constexpr double kSharedBytesPerClock = 128;
constexpr double kLoadLatency = 700;
constexpr double kStartLatency = 1000;
constexpr double kBarrierLatency = 300;
constexpr double kStepLatency = 40;
/// What a warp alone takes for an instruction.
constexpr double kLoneClocks = 2;
/// For each value that an epilogue finishes, with its share of the addresses and the store.
constexpr double kEpilogueInstructions = 12;
constexpr double kInstructionsPerLoad = 40;
/// The share of a block's latency that passes under other blocks' instructions, or under its own.
constexpr double kOverlap = 0.5;

double memory_bytes_per_clock(const Card& card) {
  constexpr double kGigahertz = 1.7;
  constexpr double kUnknown = 4;
  const Chip& chip = *card.rates;
  return chip.memory_gigabytes_per_second > 0 ? chip.memory_gigabytes_per_second / kGigahertz / chip.multiprocessors
                                              : kUnknown;
}

/// The multiply-adds of the convolution for one chunk of one instruction's pixels, with its padding.
double padded_products(const ProblemShape& shape) {
  return static_cast<double>(Layout::kMmaM) * shape.chunk_weight_bytes() / shape.operand->bytes();
}

/// The multiprocessor's time that a piece of work takes up, and the time that it takes a block alone.
struct Cost {
  double busy = 0;
  double latency = 0;
};

Cost cost_of_loads(int vectors, int bytes, int threads, const Card& card) {
  const std::int64_t each = divide_up(vectors, threads);
  const std::int64_t long_batches =
      divide_up(std::max<std::int64_t>(each - Layout::kShortBatch, 0), Layout::kLongBatch);
  const int short_batches = each > long_batches * Layout::kLongBatch ? 1 : 0;
  const double instructions =
      kInstructionsPerLoad *
      static_cast<double>(long_batches * Layout::kLongBatch + std::int64_t{short_batches} * Layout::kShortBatch);
  return {std::max(bytes / card.rates->l2_bytes_of_whole_lines, instructions * threads / kWarpSize / kIssuedPerClock),
          static_cast<double>(long_batches + short_batches) * kLoadLatency + instructions * kLoneClocks};
}

Cost cost_of_fill(const ProblemShape& shape, int pixels, int threads, const Card& card) {
  if (shape.operand == nullptr)
    return cost_of_loads(pixels * Layout::kChunk * shape.element_bytes / kVectorBytes,
                         pixels * Layout::kChunk * shape.element_bytes, threads, card);
  const std::int64_t mmas = divide_up(pixels, Layout::kMmaM);
  const std::int64_t rounds = divide_up(mmas, threads / kWarpSize);
  const double steps = shape.conv.taps[0] * shape.steps();
  const double reads = steps * (Layout::kMmaM * kMmaKBytes + Layout::kStepBytes / (rounds > 1 ? 2.0 : 1.0));
  const double tensor = 2 * padded_products(shape) / (card.rates->mma_sync_flops * shape.operand->tensor_rate);
  const double epilogue = 2 * Layout::kProductLanes * kEpilogueInstructions;
  return {static_cast<double>(mmas) * (std::max(reads / kSharedBytesPerClock, tensor) + epilogue / kIssuedPerClock) +
              shape.chunk_weight_bytes() / card.rates->l2_bytes_of_whole_lines,
          static_cast<double>(rounds) * (steps * kStepLatency + epilogue * kLoneClocks)};
}

Cost cost_of_windows(const ProblemShape& shape, const Schedule& s) {
  const int reads = shape.window.reach(0, Layout::kGroupHeight) * shape.window.reach(1, Layout::kGroupWidth);
  const double instructions = reads + Layout::kGroupHeight * Layout::kGroupWidth * Layout::kLanes *
                                          (shape.window.tap_count() + kEpilogueInstructions);
  const double setup = 2 * shape.window.tap_count() + 100;
  const auto warps = static_cast<double>(divide_up(s.groups(), kWarpSize / Layout::kGroupThreads));
  const auto rounds = static_cast<double>(divide_up(s.groups(), s.threads / Layout::kGroupThreads));
  return {(warps * instructions + setup * s.threads / kWarpSize) / kIssuedPerClock,
          (rounds * instructions + setup) * kLoneClocks + kBarrierLatency};
}

/// At most `most` pixels, in whole groups, and as even as may be.
int even_tile(int extent, int most, int group) {
  return static_cast<int>(divide_up(divide_up(extent, divide_up(extent, most)), group)) * group;
}

template <class Visit>
void for_each_schedule(const ProblemShape& shape, const Card& card, const Pair& tile, Visit visit) {
  Schedule s{.tile = tile, .inner_tile = {shape.window.reach(0, tile[0]), shape.window.reach(1, tile[1])}};
  const Pair inside{std::clamp(shape.inner_extents[0], 1, s.inner_tile[0]),
                    std::clamp(shape.inner_extents[1], 1, s.inner_tile[1])};
  s.shared_bytes = s.weights_offset = Layout::kSumBytes + s.inner_tile[0] * s.inner_tile[1] * Layout::kInnerPixelBytes;
  int patch_pixels = 0;
  if (shape.operand != nullptr) {
    const int padded_taps = shape.is_stem() ? shape.steps() * kMmaKBytes / shape.patch_pixel_bytes() : 1;
    patch_pixels = shape.conv.reach(0, inside[0]) * ((inside[1] - 1) * shape.conv.strides[1] + padded_taps);
    s.patch_offset = s.weights_offset + shape.chunk_weight_bytes();
    s.shared_bytes = s.patch_offset + patch_pixels * shape.patch_pixel_bytes();
  }
  if (s.shared_bytes > card.shared_bytes_per_block || patch_pixels > Layout::kMaxPixels) return;
  s.tiles_across = static_cast<int>(divide_up(shape.extents[1], tile[1]));
  s.tiles = divide_up(shape.extents[0], tile[0]) * s.tiles_across;
  const std::int64_t tiles_per_block = shape.slots > 0 ? divide_up(s.tiles, shape.slots) : 1;
  s.tile_blocks = divide_up(s.tiles, tiles_per_block);
  const int fitting = card.chip->shared_bytes_per_sm() / (s.shared_bytes + card.chip->shared_reserved_per_block());

  for (s.threads = Layout::kMaxThreads / 2; s.threads <= Layout::kMaxThreads; s.threads *= 2) {
    const Cost patch =
        shape.operand == nullptr
            ? Cost()
            : cost_of_loads(patch_pixels * shape.vectors(), patch_pixels * shape.patch_pixel_bytes(), s.threads, card);
    const Cost fill = cost_of_fill(shape, inside[0] * inside[1], s.threads, card);
    const Cost windows = cost_of_windows(shape, s);
    const int resident = std::clamp(fitting, 1, kThreadsPerSm / s.threads);
    // Each further block for a tile loads the patch again.
    for (int share = 1;; share += std::max(share / 2, 1)) {
      s.chunks_per_block = static_cast<int>(divide_up(shape.chunks(), share));
      s.chunk_blocks = static_cast<int>(divide_up(shape.chunks(), s.chunks_per_block));
      const std::int64_t blocks = divide_up(shape.batch * s.tile_blocks * s.chunk_blocks, card.multiprocessors);
      const double busy = static_cast<double>(blocks) * (patch.busy + s.chunks_per_block * (fill.busy + windows.busy));
      const double latency = static_cast<double>(divide_up(blocks, resident)) *
                             (kStartLatency + patch.latency + s.chunks_per_block * (fill.latency + windows.latency));
      s.clocks =
          static_cast<double>(tiles_per_block) * (std::max(busy, latency) + (1 - kOverlap) * std::min(busy, latency));
      if (s.chunk_blocks == share || s.chunks_per_block == 1 || share > 4) visit(s);
      if (s.chunks_per_block == 1) break;
    }
  }
}

/// Each layer alone waits for memory or for its arithmetic, after a fixed time. The figures are from a Hopper's traces.
double separate_clocks(const ProblemShape& shape, const Card& card) {
  const double tensor_share = !shape.is_stem() ? 0.6 : card.uses_sm90_kernels ? 0.4 : 0.2;
  constexpr double kBandwidthShare = 0.85;
  constexpr double kClocksPerTap = 0.014;
  constexpr double kClocksPerResult = 0.27;
  constexpr double kClocksPerPooled = 0.25;
  constexpr double kConvLatency = 3400;
  constexpr double kLatencyPerByteOfK = 2;
  constexpr double kElementLatency = 2200;
  const double images = static_cast<double>(shape.batch) / card.multiprocessors;
  const double bandwidth = kBandwidthShare * memory_bytes_per_clock(card) / shape.element_bytes;
  const double inner = static_cast<double>(shape.inner_extents[0]) * shape.inner_extents[1];
  const double results = static_cast<double>(shape.extents[0]) * shape.extents[1] * shape.channels;
  const double windows =
      kElementLatency + images * std::max(results * (kClocksPerResult + kClocksPerTap * shape.window.tap_count()),
                                          (inner * shape.channels + results) / bandwidth);
  // Without a convolution, the kernel is there for a pool.
  if (shape.operand == nullptr)
    return windows + kElementLatency + images * results * std::max(kClocksPerPooled, 1 / bandwidth);
  const double flops = (card.uses_sm90_kernels ? card.rates->tensor_flops : card.rates->mma_sync_flops) *
                       shape.operand->tensor_rate * tensor_share;
  const double x = inner * shape.conv.strides[0] * shape.conv.strides[1] * shape.x_channels;
  const double conv = kConvLatency + kLatencyPerByteOfK * shape.chunk_weight_bytes() / Layout::kChunk +
                      images * std::max(2 * padded_products(shape) * shape.chunks() * inner / Layout::kMmaM / flops,
                                        (x + inner * shape.channels) / bandwidth);
  const double layout_change = shape.is_stem() ? kElementLatency + images * 3 * x / bandwidth : 0;
  return layout_change + conv + windows;
}

}  // namespace

WindowShape WindowShape::of(const prim::Window& window) {
  const auto pair = [](const std::vector<std::int64_t>& list) {
    return Pair{static_cast<int>(list.at(0)), static_cast<int>(list.at(1))};
  };
  return {pair(window.taps), pair(window.strides), pair(window.dilations)};
}

int ProblemShape::steps() const {
  return static_cast<int>(
      divide_up((is_stem() ? conv.taps[1] * x_lanes() : x_channels) * operand->bytes(), kMmaKBytes));
}

int ProblemShape::patch_pixel_bytes() const {
  // An odd count of vectors puts the eight rows of an ldmatrix on all banks.
  return is_stem() ? x_lanes() * operand->bytes() : (vectors() + 1) * kVectorBytes;
}

std::optional<Schedule> choose_schedule(const ProblemShape& shape, const Card& card, std::int64_t forced) {
  std::vector<Schedule> all;
  std::optional<Schedule> best;
  const auto visit = [&](const Schedule& schedule) {
    if (forced >= 0) all.push_back(schedule);
    if (!best || schedule.clocks < best->clocks) best = schedule;
  };
  for (const int height : kTileHeights) {
    for (const int width : kTileWidths) {
      for_each_schedule(shape, card,
                        {even_tile(shape.extents[0], height, Layout::kGroupHeight),
                         even_tile(shape.extents[1], width, Layout::kGroupWidth)},
                        visit);
      if (width >= shape.extents[1]) break;
    }
    if (height >= shape.extents[0]) break;
  }
  return all.empty() ? best : all[forced % all.size()];
}

bool repays_fusion(const std::vector<ProblemShape>& samples, const Card& card) {
  // What these layers may lose at one size, and must gain in the geometric mean.
  constexpr double kMostRatio = 1.6;
  constexpr double kMostMeanRatio = 0.97;
  // Plans are the same for all cards of a chip, so that kernels compiled ahead serve them.
  Card typical(card.compute_capability);
  typical.uses_sm90_kernels = card.uses_sm90_kernels;
  double product = 1;
  double worst = 0;
  for (const ProblemShape& shape : samples) {
    const std::optional<Schedule> schedule = choose_schedule(shape, typical, -1);
    if (!schedule) return false;
    const double ratio = schedule->clocks / separate_clocks(shape, typical);
    product *= ratio;
    worst = std::max(worst, ratio);
  }
  return switches::kTile.number(-1) >= 0 ||
         (worst <= kMostRatio && std::pow(product, 1.0 / static_cast<double>(samples.size())) <= kMostMeanRatio);
}

}  // namespace steppe::cuda::depthwise
