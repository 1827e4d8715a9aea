#include "cuda/kernels/matmul/sm90/hopper_tiles.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <optional>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda {
namespace {

constexpr int kSharedPerMultiprocessor = 228 * 1024;
constexpr int kSharedReservedPerBlock = 1024;
constexpr int kMaxBoxExtent = 256;
constexpr int kMaxLogSplits = 3;
constexpr int kMaxBoxLines = 16;

using Terms = std::array<double, 26>;
/// Microseconds for each of `terms_of`, from `bench/fit_tiles.py`.
constexpr Terms kWeights{
#include "cuda/kernels/matmul/sm90/hopper_weights.inc"
};

/// The width among `choices` that pads `columns` least; the first wins a tie.
int least_wasteful(int columns, std::initializer_list<int> choices) {
  return *std::min_element(choices.begin(), choices.end(), [&](int a, int b) {
    const auto padded = [&](int width) {
      return std::max<std::int64_t>(divide_up(columns, width) * width, columns + columns / 32);
    };
    return padded(a) < padded(b);
  });
}

std::int64_t count_boxes(const ConvShape& shape, const Box& box) {
  return shape.batch * divide_up(shape.extents[0], box.tile[0]) * divide_up(shape.extents[1], box.tile[1]);
}

std::optional<Box> best_box(const ConvShape& shape, int rows) {
  if (shape.strides[1] != 1) return std::nullopt;
  std::optional<Box> best;
  std::int64_t least = 0;
  const auto consider = [&](std::int64_t lines, std::int64_t width, bool is_octet) {
    Box box{{static_cast<int>(std::min(lines, shape.extents[0])), static_cast<int>(width)}};
    box.loaded = {(box.tile[0] - 1) * shape.strides[0] + 1 + shape.span(0), box.tile[1] + shape.span(1)};
    if (is_octet) box.octet_pixels = shape.strides[0] * box.loaded[1];
    box.pitch = is_octet ? 8 : box.loaded[1];
    const std::int64_t pixels = std::int64_t{box.loaded[0]} * box.loaded[1];
    if (std::max(box.loaded[0], box.loaded[1]) > kMaxBoxExtent || pixels > std::int64_t{rows} * shape.tap_count())
      return;
    const std::int64_t cost = count_boxes(shape, box) * (std::int64_t{rows} * shape.tap_count() + pixels);
    if (!best || cost < least) best = box, least = cost;
  };
  if (shape.tap_count() > 1) consider(rows / 8, 8, true);
  if (shape.strides[0] != 1) return best;
  for (std::int64_t lines = 1; lines <= std::min<std::int64_t>(shape.extents[0], kMaxBoxLines); ++lines) {
    // The rows that fall on the margin at the end of each line but the last are computed and dropped.
    const std::int64_t widest = (rows - (lines - 1) * shape.span(1)) / lines;
    if (widest > 0)
      consider(lines,
               shape.tap_count() == 1 ? widest : divide_up(shape.extents[1], divide_up(shape.extents[1], widest)),
               false);
  }
  return best;
}

/// Sizes the rings for `sharers` blocks on a multiprocessor. False if they do not fit.
bool fit_stages(const ConvShape& shape, const HopperTile& tile, const Target& target, int sharers, Division& d) {
  const int splits = 1 << d.log_splits;
  const int steps_per_item = d.is_boxed ? shape.tap_count() : 1;
  const auto items = static_cast<int>(divide_up(shape.chunks * shape.tap_count() / steps_per_item, splits));
  const int steps = items * steps_per_item;
  const std::int64_t tiles = d.row_tiles * d.column_tiles;
  std::int64_t blocks =
      splits > 1 ? tiles : std::min<std::int64_t>(tiles, std::int64_t{sharers} * target.multiprocessors);
  const int weight_bytes = tile.columns * shape.row_bytes;
  const int inbox = splits == 1 ? 0
                                : static_cast<int>(divide_up(tile.columns * shape.element_bytes / 16, splits)) *
                                      splits * 4096 / shape.element_bytes;
  const int room =
      std::min(kSharedPerMultiprocessor / sharers - kSharedReservedPerBlock, target.shared_bytes_per_block) -
      kHopperSharedOverhead - inbox;
  const auto most_inputs = static_cast<int>(std::min<std::int64_t>(items * divide_up(tiles, blocks), kMaxInputStages));
  const int least_inputs = std::min(most_inputs, d.is_boxed && steps_per_item > 1 ? 2 : 3);

  // A block can keep its weights if all its tiles are in one column.
  const bool stays_in_column = blocks == tiles || blocks % d.column_tiles * 16 <= blocks;
  d.keeps_weights =
      stays_in_column && items <= kMaxWeightStages && steps * weight_bytes + least_inputs * d.input_stage_bytes <= room;
  if (d.keeps_weights) {
    if (blocks != tiles) blocks -= blocks % d.column_tiles;
    d.weight_stages = steps;
  } else {
    const int inputs =
        steps_per_item > 1 ? least_inputs : std::min(most_inputs, room / (d.input_stage_bytes + weight_bytes));
    d.weight_stages = std::min((room - inputs * d.input_stage_bytes) / weight_bytes, kMaxWeightStages);
    if (d.weight_stages < 3) return false;
  }
  d.input_stages = std::min(most_inputs, (room - d.weight_stages * weight_bytes) / d.input_stage_bytes);
  d.blocks = static_cast<int>(blocks * splits);
  d.shared_bytes =
      kHopperSharedOverhead + inbox + d.input_stages * d.input_stage_bytes + d.weight_stages * weight_bytes;
  return d.input_stages >= least_inputs;
}

/// A cluster lies within one group of multiprocessors, and the groups' sizes are uneven.
int usable_multiprocessors(const Target& target, int cluster) {
  return cluster <= 2 ? target.multiprocessors : std::max(target.multiprocessors * 10 / 11 / cluster, 1) * cluster;
}

/// What the time is made of, each in thousands of cycles or in plain counts.
Terms terms_of(const ConvShape& shape, const HopperTile& tile, const Division& d, const Target& target) {
  const int splits = 1 << d.log_splits;
  const int steps_per_item = d.is_boxed ? shape.tap_count() : 1;
  const auto items = static_cast<double>(divide_up(shape.chunks * shape.tap_count() / steps_per_item, splits));
  const double steps = items * steps_per_item;
  const std::int64_t parts = d.row_tiles * d.column_tiles * splits;
  // The tiles of the busiest multiprocessor, and those that one of its blocks takes in turn.
  const int usable = usable_multiprocessors(target, splits);
  const auto load = static_cast<double>(divide_up(parts, usable));
  const int fitting =
      std::min(tile.blocks_per_multiprocessor(), kSharedPerMultiprocessor / (d.shared_bytes + kSharedReservedPerBlock));
  const auto rounds = static_cast<double>(divide_up(parts, std::min(d.blocks, fitting * usable)));
  const double share = static_cast<double>(parts) / target.multiprocessors;

  // An operation of 64 rows is bound by the tensor cores, or when narrow by reading shared memory.
  const double step_cycles =
      shape.row_bytes / 32.0 * tile.groups * tile.slabs * std::max(tile.columns / 2.0, 16 + tile.columns / 4.0);
  const double multiplying = load * steps * step_cycles / 1000;
  const double weight_bytes = steps * tile.columns * shape.row_bytes;
  const double early_bytes = std::min<double>(steps, d.weight_stages) * tile.columns * shape.row_bytes;
  const double streamed = items * d.item_bytes + (d.keeps_weights ? 0 : weight_bytes - early_bytes / rounds);
  const double loading = load * streamed / 48000;
  const double result_bytes = static_cast<double>(tile.rows()) * tile.columns * shape.epilogue_bytes / splits;
  const double finishing = load * result_bytes / 24000;
  const bool is_alone = load <= rounds;
  const bool blocks_next = d.shared_bytes > kSharedPerMultiprocessor / 2 - kSharedReservedPerBlock || tile.groups > 1;
  return {multiplying,
          loading,
          std::max(multiplying, loading),
          std::max({multiplying, loading + finishing}),
          finishing,
          is_alone ? finishing : 0,
          share * streamed / 48000,
          share * steps * step_cycles / 1000,
          d.is_boxed ? 0 : load * items * tile.rows() / 1000,
          rounds,
          rounds * steps,
          is_alone ? rounds * steps : 0,
          rounds * items / d.input_stages,
          d.keeps_weights ? 0 : rounds * steps / d.weight_stages,
          rounds * tile.sums() / 16,
          splits > 1 ? 1.0 : 0,
          splits > 1 ? splits * share : 0,
          splits > 1 ? tile.columns / 32.0 : 0,
          blocks_next ? 1.0 : 0,
          std::min<double>(share, fitting) * d.shared_bytes / kSharedPerMultiprocessor,
          std::min<double>(share, fitting) * early_bytes / 48000,
          std::min<double>(load, fitting),
          splits > 1 ? rounds - 1 : 0,
          d.keeps_weights || steps_per_item == 1 ? 0 : rounds * steps,
          is_alone && tile.groups == 1 ? multiplying : 0,
          is_alone ? rounds * items : 0};
}

template <class Visit>
void for_each_division(const ConvShape& shape, const HopperTile& tile, const Target& target, Division d, Visit visit) {
  const int pixels = d.is_boxed ? d.box.loaded[0] * d.box.loaded[1] : tile.rows();
  // Rows that are dropped may lie past the box, but not past the stage.
  const int read =
      d.is_boxed ? (tile.rows() / 8 - 1) * d.box.octet_pixels + 8 + shape.span(0) * d.box.loaded[1] + shape.span(1)
                 : pixels;
  d.item_bytes = pixels * shape.row_bytes;
  d.input_stage_bytes =
      static_cast<int>(divide_up(std::int64_t{std::max(pixels, read)} * shape.row_bytes, 1024) * 1024);
  d.row_tiles = d.is_boxed ? count_boxes(shape, d.box) : divide_up(shape.pixels(), tile.rows());
  d.column_tiles = static_cast<int>(divide_up(shape.columns, tile.columns));
  const int items = d.is_boxed ? shape.chunks : shape.chunks * shape.tap_count();
  for (d.log_splits = 0; d.log_splits <= (tile.rows() == 64 ? kMaxLogSplits : 0) && items >> d.log_splits > 0;
       ++d.log_splits) {
    const std::int64_t parts = d.row_tiles * d.column_tiles << d.log_splits;
    if (1 << d.log_splits > target.max_cluster_blocks) break;
    if (d.log_splits > 0 && parts > std::int64_t{2} * target.multiprocessors) break;
    int previous_bytes = 0;
    for (int sharers = tile.blocks_per_multiprocessor(); sharers > 0; --sharers) {
      if (!fit_stages(shape, tile, target, sharers, d)) continue;
      const bool is_new = d.shared_bytes != previous_bytes || parts > std::int64_t{sharers} * target.multiprocessors;
      if (is_new) visit(d);
      previous_bytes = d.shared_bytes;
    }
  }
}

}  // namespace

std::vector<HopperTile> tiles_for(const ConvShape& shape) {
  const int columns = shape.columns / shape.groups;
  const int middle = least_wasteful(columns, {128, 96});
  const int wide = least_wasteful(columns, {256, 224, 192, 160});
  std::vector<HopperTile> tiles{{1, 1, 32}};
  if (columns <= 32) tiles.insert(tiles.end(), {{1, 2, 32}, {1, 4, 32}});
  if (columns > 32) tiles.insert(tiles.end(), {{1, 1, 64}, {1, 2, 64}});
  if (columns > 32 && columns <= 64 && shape.tap_count() > 1) tiles.push_back({1, 4, 64});
  if (columns > 64) tiles.insert(tiles.end(), {{1, 1, middle}, {1, 2, middle}});
  if (columns > 64 && columns <= 128 && shape.tap_count() > 1) tiles.push_back({2, 2, middle});
  if (columns > 128) tiles.push_back({2, 1, wide});
  if (wide == 256 && columns % 192 == 0) tiles.push_back({2, 1, 192});
  if (wide != 160 && columns > 512 && divide_up(columns, 160) * 160 <= columns + columns / 20)
    tiles.push_back({2, 1, 160});
  std::erase_if(tiles, [&](const HopperTile& tile) { return shape.groups > 1 && columns % tile.columns != 0; });
  return tiles;
}

Division divide(const ConvShape& shape, const std::vector<HopperTile>& tiles, const Target& target,
                std::int64_t forced) {
  std::vector<Division> all;
  std::optional<Division> best;
  double least = 0;
  std::array<std::optional<Box>, 3> boxes;
  const bool is_line = shape.tap_count() == 1 && shape.batch == 1 && shape.extents[0] == 1;
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (is_line || shape.tap_count() > 1) boxes.at(i) = best_box(shape, 64 << i);
  }
  for (int index = 0; index < tiles.size(); ++index) {
    const HopperTile& tile = tiles[index];
    const auto visit = [&](const Division& division) {
      if (forced >= 0) all.push_back(division);
      const Terms terms = terms_of(shape, tile, division, target);
      const double cost = std::inner_product(terms.begin(), terms.end(), kWeights.begin(), 0.0);
      if (!best || cost < least) best = division, least = cost;
    };
    const std::optional<Box>& box = boxes.at(tile.rows() / 128);
    if (box) for_each_division(shape, tile, target, {index, true, *box}, visit);
    if (!box || !is_line) for_each_division(shape, tile, target, {index}, visit);
  }
  if (!best) fail(ErrorKind::kInternal, "internal error: no tile fits a convolution.");
  return forced >= 0 ? all[forced % all.size()] : *best;
}

Division leaving_room(const ConvShape& shape, const HopperTile& tile, const Target& target, const Division& alone) {
  const std::int64_t parts = alone.row_tiles * alone.column_tiles << alone.log_splits;
  for (int sharers = tile.blocks_per_multiprocessor(); sharers > 1; --sharers) {
    Division lean = alone;
    if (fit_stages(shape, tile, target, sharers, lean)) return lean.blocks == parts ? lean : alone;
  }
  return alone;
}

std::string describe(const ConvShape& shape, const HopperTile& tile, const Division& d, const Target& target) {
  return fmt::format(
      "{}x{}x{} k{}x{}/{} c{}x{} n{} e{}+{} | {}x{}x{} {} split{} stages{}+{}{} | {:.4g}", shape.batch,
      shape.extents[0], shape.extents[1], shape.taps[0], shape.taps[1], shape.strides[0], shape.chunks, shape.row_bytes,
      shape.columns, shape.element_bytes, shape.epilogue_bytes, tile.groups, tile.slabs * 64, tile.columns,
      d.is_boxed ? fmt::format("box{}", fmt::join(d.box.tile, "x")) : "im2col", 1 << d.log_splits, d.input_stages,
      d.weight_stages, d.keeps_weights ? "kept" : "", fmt::join(terms_of(shape, tile, d, target), " "));
}

}  // namespace steppe::cuda
