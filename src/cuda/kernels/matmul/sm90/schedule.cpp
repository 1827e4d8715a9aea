#include "cuda/kernels/matmul/sm90/schedule.h"

#include <algorithm>
#include <optional>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"
#include "cuda/kernels/matmul/sm90/cost.h"

namespace steppe::cuda::sm90 {
namespace {

constexpr int kMaxBoxExtent = 256;
constexpr int kMaxSplitK = 8;
/// A large tile has many partial sums to send.
constexpr int kMaxLargeSplitK = 2;
/// Along K, of a large tile and of each of its splits.
constexpr int kLeastLargeSteps = 12;
/// In 8 bits a step is twice as deep, and operands come from L2 no faster.
constexpr int kLeastLargeDepthOfBytes = 768;
/// What a thread's registers hold beside an epilogue.
constexpr int kMostSumRegisters = 128;
constexpr int kMaxBoxLines = 16;
constexpr int kLogBand = 3;
constexpr int kLeastStepsToMulticast = 24;

/// The width among `choices` that pads `n` least; the first wins a tie.
int least_wasteful(int n, std::initializer_list<int> choices) {
  return std::ranges::min(choices, {},
                          [&](int width) { return std::max<std::int64_t>(divide_up(n, width) * width, n + n / 32); });
}

std::int64_t count_boxes(const ProblemShape& shape, const Box& box) {
  return shape.batch * divide_up(shape.extents[0], box.tile[0]) * divide_up(shape.extents[1], box.tile[1]);
}

std::optional<Box> best_box(const ProblemShape& shape, int tile_m) {
  if (shape.strides[1] != 1) return std::nullopt;
  std::optional<Box> best;
  std::int64_t least = 0;
  const auto consider = [&](std::int64_t lines, std::int64_t width, bool is_eight_wide) {
    Box box{{static_cast<int>(std::min(lines, shape.extents[0])), static_cast<int>(width)}};
    box.loaded = {(box.tile[0] - 1) * shape.strides[0] + 1 + shape.span(0), box.tile[1] + shape.span(1)};
    if (is_eight_wide) box.stride_pixels = shape.strides[0] * box.loaded[1];
    box.pitch = is_eight_wide ? 8 : box.loaded[1];
    const std::int64_t pixels = std::int64_t{box.loaded[0]} * box.loaded[1];
    if (std::max(box.loaded[0], box.loaded[1]) > kMaxBoxExtent || pixels > std::int64_t{tile_m} * shape.tap_count())
      return;
    const std::int64_t cost = count_boxes(shape, box) * (std::int64_t{tile_m} * shape.tap_count() + pixels);
    if (!best || cost < least) best = box, least = cost;
  };
  if (shape.tap_count() > 1) consider(tile_m / 8, 8, true);
  if (shape.strides[0] != 1) return best;
  for (std::int64_t lines = 1; lines <= std::min<std::int64_t>(shape.extents[0], kMaxBoxLines); ++lines) {
    // The rows that fall on the halo at the end of each line but the last are computed and dropped.
    const std::int64_t widest = (tile_m - (lines - 1) * shape.span(1)) / lines;
    if (widest <= 0) continue;
    consider(lines, shape.tap_count() == 1 ? widest : divide_up(shape.extents[1], divide_up(shape.extents[1], widest)),
             false);
  }
  return best;
}

int partial_sum_bytes(const ProblemShape& shape, const Sm90Tile& tile, int split_k) {
  const int lanes = shape.lanes();
  return split_k == 1 ? 0
                      : static_cast<int>(divide_up(split_k_parts(tile, lanes), split_k)) * split_k *
                            split_k_part_bytes(tile, lanes);
}

/// Sizes the rings for this occupancy. False if they do not fit.
bool fit_stages(const ProblemShape& shape, const Sm90Tile& tile, const Card& card, int blocks_per_sm, Schedule& s) {
  const int steps_per_load = s.steps_per_load(shape);
  const auto loads = static_cast<int>(divide_up(s.loads(shape), s.split_k()));
  const int steps = loads * steps_per_load;
  const std::int64_t tiles = s.tiles_m * s.tiles_n;
  std::int64_t blocks =
      s.split_k() > 1 ? tiles : std::min<std::int64_t>(tiles, std::int64_t{blocks_per_sm} * card.multiprocessors);
  const int stage_bytes_b = tile.tile_n * shape.tile_k_bytes;
  const int partial_bytes = partial_sum_bytes(shape, tile, s.split_k());
  const int fixed_bytes = kSm90HeaderBytes + (tile.is_large() ? 0 : partial_bytes);
  const int room = std::min(card.chip->shared_bytes_per_sm() / blocks_per_sm - kSharedReservedPerBlock,
                            card.shared_bytes_per_block) -
                   fixed_bytes;
  const auto most_a = static_cast<int>(std::min<std::int64_t>(loads * divide_up(tiles, blocks), kMaxStagesA));
  const int least_a = std::min(most_a, steps_per_load > 1 ? 2 : 3);

  // A block's weights can stay resident if all its tiles have the same columns.
  const bool stays_in_column = blocks == tiles || blocks % s.tiles_n * 16 <= blocks;
  const bool must_stream_b = tile.defers_epilogue() && steps_per_load > 1;
  s.is_b_resident = stays_in_column && !must_stream_b && loads <= kMaxStagesB &&
                    steps * stage_bytes_b + least_a * s.stage_bytes_a <= room;
  if (s.is_b_resident) {
    if (blocks != tiles) blocks -= blocks % s.tiles_n;
    s.stages_b = steps;
  } else {
    const int stages_a = steps_per_load > 1 ? least_a : std::min(most_a, room / (s.stage_bytes_a + stage_bytes_b));
    s.stages_b = std::min((room - stages_a * s.stage_bytes_a) / stage_bytes_b, kMaxStagesB);
    if (s.stages_b < 3) return false;
  }
  s.stages_a = std::min(most_a, (room - s.stages_b * stage_bytes_b) / s.stage_bytes_a);
  const bool has_bands = tile.is_large() && !s.is_b_resident && !shape.is_counted && s.tiles_m > 1 && s.split_k() == 1;
  s.log_band = has_bands ? kLogBand : 0;
  // A cluster takes a microsecond or two longer to start and end, which one wave of short or narrow tiles does not
  // repay.
  const bool is_long = s.work_items() > blocks || (tile.warpgroups > 1 && steps >= kLeastStepsToMulticast);
  s.multicasts = has_bands && is_long && card.max_cluster_blocks >= 2 && card.multiprocessors % 2 == 0;
  if (s.multicasts) blocks += blocks % 2;
  s.blocks = static_cast<int>(blocks * s.split_k());
  const int stage_bytes = s.stages_a * s.stage_bytes_a + s.stages_b * stage_bytes_b;
  s.shared_bytes = fixed_bytes + std::max(stage_bytes, tile.is_large() ? partial_bytes : 0);
  return s.stages_a >= least_a && s.shared_bytes <= fixed_bytes + room;
}

template <class Visit>
void for_each_schedule(const ProblemShape& shape, const Sm90Tile& tile, const Card& card, Schedule s, Visit visit) {
  const int pixels = s.has_halo ? s.box.loaded[0] * s.box.loaded[1] : tile.tile_m();
  // Rows that are dropped may lie past the box, but not past the stage.
  const int read =
      s.has_halo ? (tile.tile_m() / 8 - 1) * s.box.stride_pixels + 8 + shape.span(0) * s.box.loaded[1] + shape.span(1)
                 : pixels;
  s.load_bytes = pixels * shape.tile_k_bytes;
  s.stage_bytes_a = static_cast<int>(
      divide_up(std::int64_t{std::max(pixels, read)} * shape.tile_k_bytes, kSwizzleAlignment) * kSwizzleAlignment);
  s.tiles_m = s.has_halo ? count_boxes(shape, s.box) : divide_up(shape.m(), tile.tile_m());
  s.tiles_n = static_cast<int>(divide_up(shape.n, tile.tile_n));
  const int most_parts = tile.is_large()
                             ? std::min(kMaxLargeSplitK, s.loads(shape) * s.steps_per_load(shape) / kLeastLargeSteps)
                             : kMaxSplitK;
  const int most_splits =
      tile.allows_split_k() ? std::max(std::min({most_parts, s.loads(shape), card.max_cluster_blocks}), 1) : 1;
  for (s.log_split_k = 0; s.split_k() <= most_splits; ++s.log_split_k) {
    if (s.split_k() > 1 && s.work_items() > std::int64_t{tile.is_large() ? 1 : 2} * card.multiprocessors) break;
    int previous_bytes = 0;
    for (int blocks_per_sm = tile.blocks_per_sm(); blocks_per_sm > 0; --blocks_per_sm) {
      if (!fit_stages(shape, tile, card, blocks_per_sm, s)) continue;
      const bool is_new =
          s.shared_bytes != previous_bytes || s.work_items() > std::int64_t{blocks_per_sm} * card.multiprocessors;
      if (is_new) visit(s);
      previous_bytes = s.shared_bytes;
    }
  }
}

}  // namespace

std::vector<Sm90Tile> tiles_for(const ProblemShape& shape) {
  const int n = shape.n / shape.groups;
  const int middle = shape.gives_codes ? 128 : least_wasteful(n, {128, 96});
  const int wide = shape.gives_codes ? least_wasteful(n, {256, 192}) : least_wasteful(n, {256, 224, 192, 160});
  const bool has_taps = shape.tap_count() > 1;
  std::vector<Sm90Tile> tiles{{.tile_n = 32}};
  if (n <= 32) tiles.insert(tiles.end(), {{.mmas_m = 2, .tile_n = 32}, {.mmas_m = 4, .tile_n = 32}});
  if (n > 32) tiles.insert(tiles.end(), {{.tile_n = 64}, {.mmas_m = 2, .tile_n = 64}});
  if (n > 32 && n <= 64 && has_taps) tiles.push_back({.mmas_m = 4, .tile_n = 64});
  if (n > 64) tiles.insert(tiles.end(), {{.tile_n = middle}, {.mmas_m = 2, .tile_n = middle}});
  if (n > 64 && n <= 128 && has_taps) tiles.push_back({.warpgroups = 2, .mmas_m = 2, .tile_n = middle});
  if (n > 128) tiles.push_back({.warpgroups = 2, .tile_n = wide});
  if (wide == 256 && n % 192 == 0) tiles.push_back({.warpgroups = 2, .tile_n = 192});
  if (wide != 160 && n > 512 && divide_up(n, 160) * 160 <= n + n / 20)
    tiles.push_back({.warpgroups = 2, .tile_n = 160});
  if (n > 64 && shape.promotes) tiles.push_back({.warpgroups = 2, .tile_n = middle});
  for (Sm90Tile& tile : tiles) {
    tile.is_deep = shape.element_bytes == 1 ? shape.depth() >= kLeastLargeDepthOfBytes
                                            : shape.chunks * shape.tap_count() >= kLeastLargeSteps;
    // A deferred epilogue and a prologue would each want the time between two steps.
    if (shape.has_prologue) tile.is_deep = false;
    tile.gives_codes = shape.gives_codes;
    tile.promotes = shape.promotes;
  }
  std::erase_if(tiles, [&](const Sm90Tile& tile) {
    return (shape.groups > 1 && n % tile.tile_n != 0) || tile.tile_n % (4 * shape.lanes()) != 0 ||
           tile.sum_registers() > kMostSumRegisters;
  });
  return tiles;
}

Schedule choose_schedule(const ProblemShape& shape, const std::vector<Sm90Tile>& tiles, const Card& card,
                         std::int64_t forced) {
  std::vector<Schedule> all;
  std::optional<Schedule> best;
  double least = 0;
  // For a tile M of 64, 128 and 256.
  std::array<std::optional<Box>, 3> boxes;
  const bool is_line = shape.tap_count() == 1 && shape.batch == 1 && shape.extents[0] == 1;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (is_line || shape.tap_count() > 1) boxes.at(i) = best_box(shape, kWgmmaM << i);
  }
  for (int index = 0; index < tiles.size(); ++index) {
    const Sm90Tile& tile = tiles[index];
    const auto visit = [&](const Schedule& schedule) {
      if (forced >= 0) all.push_back(schedule);
      const double cost = cost_of(shape, tile, schedule, card);
      if (!best || cost < least) best = schedule, least = cost;
    };
    const std::optional<Box>& box = boxes.at(tile.tile_m() / (2 * kWgmmaM));
    if (box) for_each_schedule(shape, tile, card, {.tile = index, .has_halo = true, .box = *box}, visit);
    if (!box || !is_line) for_each_schedule(shape, tile, card, {.tile = index}, visit);
  }
  if (!best) fail(ErrorKind::kInternal, "internal error: no tile fits a convolution.");
  return forced >= 0 ? all[forced % all.size()] : *best;
}

Schedule leaving_room(const ProblemShape& shape, const Sm90Tile& tile, const Card& card, const Schedule& alone) {
  for (int blocks_per_sm = tile.blocks_per_sm(); blocks_per_sm > 1; --blocks_per_sm) {
    Schedule lean = alone;
    if (fit_stages(shape, tile, card, blocks_per_sm, lean)) return lean.blocks == alone.work_items() ? lean : alone;
  }
  return alone;
}

}  // namespace steppe::cuda::sm90
