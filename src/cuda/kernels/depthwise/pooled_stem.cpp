#include "cuda/kernels/depthwise/pooled_stem.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "cuda/kernels/depthwise/schedule.h"
#include "cuda/kernels/depthwise/window_routine.h"
#include "ir/plain_views.h"

namespace steppe::cuda::depthwise {
namespace {

using Stem = PooledStemLayout;

Stem stem_of(const prim::Depthwise& primitive, const Dim& x_channels, const Dim& channels,
             const OperandTraits& operand) {
  const WindowShape conv = WindowShape::of(primitive.conv.value()), pool = WindowShape::of(primitive.window);
  return {.element_bytes = operand.bytes(),
          .x_channels = static_cast<int>(x_channels.offset()),
          .channels = static_cast<int>(channels.offset()),
          .taps_y = conv.taps[0],
          .taps_x = conv.taps[1],
          .stride_y = conv.strides[0],
          .stride_x = conv.strides[1],
          .pool_taps_y = pool.taps[0],
          .pool_taps_x = pool.taps[1]};
}

Stem stem_of(const DepthwiseWork& work, const OperandTraits& operand) {
  return stem_of(work.primitive, work.x.dim(-1), work.shape.back(), operand);
}

class PooledStemRoutine final : public WindowRoutine {
 public:
  PooledStemRoutine(const Plan& plan, const Kernel& kernel)
      : WindowRoutine(plan, kernel),
        stem_(stem_of(*kernel.head->as<prim::Depthwise>(), x_channels_, channels_, *operand_)) {
    detail += "pooled in registers";
    std::string support = print_x(plan, kernel, DepthwiseLayout::kStemChannels);
    support += print_inner(plan, kernel, stem_.lanes());
    support += print_results(plan, kernel, stem_.lanes());
    support += fmt::format(
        "struct Config {{\n  static constexpr PooledStemLayout kLayout{{{}}};\n"
        "  static constexpr OperandType kType = {};\n  static constexpr unsigned kPadding = {}U;\n}};\n",
        fmt::join(std::bit_cast<std::array<int, sizeof stem_ / sizeof(int)>>(stem_), ", "), operand_->device_name,
        std::bit_cast<unsigned>(kernel.head->as<prim::Depthwise>()->padding));
    add_source({.header = "pooled_stem.cuh",
                .members = "DepthwiseProblem problem;",
                .support = support,
                .bounds = fmt::format("{}, {}", Stem::kWarps * kWarpSize, stem_.blocks_per_sm()),
                .body = "  PooledStem<Config, Input, Inner, Epilogue, Arguments>::run(args);\n",
                .compile_ms = 700});
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    DepthwiseProblem p = problem_in(frame);
    p.tiles_across = divisor_for(divide_up(p.extents[1], stem_.tile_width()));
    p.chunk_blocks = divisor_for(stem_.chunks() / stem_.chunks_per_block());
    const std::int64_t columns = batch_in(frame) * p.tiles_across.value * p.chunk_blocks.value;
    if (columns == 0 || p.extents[0] == 0 || p.extents[1] == 0) return false;
    p.tile[0] = tile_height(columns, p.extents[0]);
    p.tile_blocks = divisor_for(divide_up(p.extents[0], p.tile[0]));
    check_tiles(columns * p.tile_blocks.value, frame);
    launch.variant = 0;
    launch.grid = {static_cast<unsigned>(columns * p.tile_blocks.value), 1, 1};
    launch.block = {Stem::kWarps * kWarpSize, 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = stem_.patch_height(p.tile[0]) * stem_.patch_row_bytes();
    if (launch.wants_note) launch.note = fmt::format("tile {}x{}", p.tile[0], stem_.tile_width());
    write_arguments(frame, control, launch, p);
    return true;
  }

 private:
  /// For this many columns of tiles. Costs count a busy multiprocessor's time for a tile's row, and are an H200's.
  int tile_height(std::int64_t columns, int extent) const {
    constexpr double kBlockWork = 1.5;
    // Of a block alone.
    constexpr double kRowLatency = 1.4;
    constexpr double kBlockLatency = 2.2;
    const int shared_bytes =
        std::min(card_.shared_bytes_per_block,
                 card_.chip->shared_bytes_per_sm() / stem_.blocks_per_sm() - card_.chip->shared_reserved_per_block());
    const int most_rows = std::min(shared_bytes / stem_.patch_row_bytes(),
                                   DepthwiseLayout::kExactProduct / (stem_.patch_width() * stem_.patch_width()));
    int best = 1;
    double least = 0;
    int height = 1;
    for (; height <= extent && (height == 1 || stem_.patch_height(height) <= most_rows); ++height) {
      const std::int64_t blocks = divide_up(columns * divide_up(extent, height), card_.multiprocessors);
      const double busy = static_cast<double>(blocks) * (height + kBlockWork);
      const double latency =
          static_cast<double>(divide_up(blocks, stem_.blocks_per_sm())) * (height * kRowLatency + kBlockLatency);
      const double cost = std::max(busy, latency) + std::min(busy, latency) / 2;
      if (height == 1 || cost < least) best = height, least = cost;
    }
    const std::int64_t forced = forced_tile();
    return forced < 0 ? best : 1 + static_cast<int>(forced % (height - 1));
  }

  Stem stem_;
};

}  // namespace

bool suits_pooled_stem(const DepthwiseWork& work, const OperandTraits& operand) {
  const WindowShape conv = WindowShape::of(work.primitive.conv.value()), pool = WindowShape::of(work.primitive.window);
  const Stem stem = stem_of(work, operand);
  const auto fits = [](int taps) { return taps == Stem::kPoolStride || taps == Stem::kPoolStride + 1; };
  return work.primitive.takes_max && operand.uses_tensor_cores() && conv.tap_count() > 1 &&
         conv.dilations == Pair{1, 1} && pool.dilations == Pair{1, 1} &&
         pool.strides == Pair{Stem::kPoolStride, Stem::kPoolStride} && std::ranges::all_of(pool.taps, fits) &&
         stem.x_channels <= DepthwiseLayout::kStemChannels && stem.steps() <= Stem::kMaxFragments &&
         work.shape[2].range().high >= stem.strip_width();
}

Value pack_pooled_stem(const DepthwiseWork& work, const OperandTraits& operand) {
  Builder& b = builder_of(work.weight);
  const Stem stem = stem_of(work, operand);
  const Value pixels = pad_rows_to_multiple(work.weight, stem.pixel_lanes());
  const Value rows = pad_rows_to_multiple(
      plain_reshape(pixels, {stem.channels, stem.taps_y, stem.taps_x * stem.pixel_lanes()}), operand.lanes());
  const Dim depth = rows.dim(1) * rows.dim(2);
  const Shape missing{stem.chunks() * stem.mmas_m() * Stem::kMmaM - stem.channels,
                      2 * stem.steps() * operand.lanes() - depth};
  Value padded = plain_pad(plain_reshape(rows, {stem.channels, depth}), {0, 0}, missing, b.scalar(rows.dtype(), 0));
  if (operand.rounding) padded = b.map(*operand.rounding, {padded});
  // The outputs are permuted so that a thread's sums are neighbours.
  enum Axis : std::uint8_t { kChunk, kRow, kInstruction, kHalf, kStep, kVector, kThread, kElement };
  const Shape split{stem.chunks(), 8, stem.mmas_m(), 2, stem.steps(), 2, 4, 4 / operand.bytes()};
  const Value ordered =
      b.transpose(plain_reshape(padded, split), {kChunk, kInstruction, kStep, kRow, kThread, kVector, kHalf, kElement});
  return b.add(prim::Stored{}, {plain_reshape(ordered, {padded.size()})}, padded.dtype(), {padded.size()});
}

std::unique_ptr<GeneratedRoutine> make_pooled_stem_routine(const Plan& plan, const Kernel& kernel) {
  return std::make_unique<PooledStemRoutine>(plan, kernel);
}

}  // namespace steppe::cuda::depthwise
