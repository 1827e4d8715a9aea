// Attention by mma.sync, on any chip: sm80_attention.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cuda/kernels/attention/routine.h"
#include "cuda/kernels/attention/sm80/sm80_attention_layout.cuh"
#include "passes/attention_masks.h"

namespace steppe::cuda {
namespace {

constexpr int kLeastTileN = 16;
/// Leaves room for three blocks on a multiprocessor of a large chip.
constexpr int kSharedBudget = 72 * 1024;
/// With less, a multiprocessor is one that has few tensor cores for its registers, and four blocks keep them busy.
constexpr int kSharedForFiveBlocks = 128 * 1024;
constexpr int kLongSequence = 512;
/// From here on, a causal mask gives some tiles of queries many times the work of others.
constexpr int kUnevenSequence = 1024;
/// The registers allow so many blocks of the first tile on a multiprocessor, whatever the head.
constexpr int kSureBlocksPerSm = 2;
/// What a score function is assumed to load for each key, before it is generated.
constexpr int kMostColumnBytes = 256;
/// What each of its loads adds to `AttentionRoutine::column_bytes`.
constexpr int kBytesOfOneLoad = 8;

struct Sm80AttentionTile {
  int warps = 4;
  /// For each warp. Two halve the reads of shared memory.
  int mmas_m = 1;
  int tile_n = 64;  ///< Keys.
  int stages = 2;
  QueriesIn queries_in = QueriesIn::kRegisters;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 1;
  bool may_split = false;
  bool is_persistent = false;

  int tile_m() const { return warps * mmas_m * 16; }
  int shared_bytes(const OperandTraits& operand, HeadSizes sizes, int column_bytes) const {
    const AttentionStage stage{
        .element_bytes = operand.bytes(), .head_size = sizes.head, .value_size = sizes.value, .queries_in = queries_in};
    return stages * tile_n * stage.bytes_per_key(std::max(column_bytes, 1)) +
           (queries_in == QueriesIn::kSharedMemory ? tile_m() * stage.key_pitch() : 0);
  }
};

/// Without cp.async, keys and values pass through registers, which leaves fewer for the queries.
QueriesIn usual_place_of_queries(const Card& card, const OperandTraits& operand, HeadSizes sizes) {
  const int most_bytes = (card.chip->features.cp_async ? 16 : 12) * kMmaKBytes;
  return sizes.head * operand.bytes() <= most_bytes ? QueriesIn::kRegisters : QueriesIn::kGlobalMemory;
}

int shared_bytes(const AttentionRoutine& routine, const Sm80AttentionTile& tile) {
  return tile.shared_bytes(routine.operand, routine.sizes, routine.column_bytes);
}

bool fits_twice(const AttentionRoutine& routine, const Sm80AttentionTile& tile) {
  return routine.blocks_that_fit(shared_bytes(routine, tile)) >= 2;
}

/// The tile that serves every shape.
Sm80AttentionTile first_tile(const AttentionRoutine& routine) {
  const int room = routine.card().shared_bytes_per_block;
  Sm80AttentionTile tile{.queries_in = usual_place_of_queries(routine.card(), routine.operand, routine.sizes)};
  if (shared_bytes(routine, tile) > std::min(kSharedBudget, room)) tile.tile_n = 32;
  if (shared_bytes(routine, tile) > room) tile.tile_n = kLeastTileN;
  return tile;
}

/// The first, and then those for ever larger problems.
std::vector<Sm80AttentionTile> tiles_for_all_sizes(const AttentionRoutine& routine) {
  std::vector tiles{first_tile(routine)};
  if (!routine.is_aligned) return tiles;
  const Card& card = routine.card();
  const int size = std::max(routine.sizes.head, routine.sizes.value);
  const bool is_narrow = routine.operand.bytes() <= 2;
  if (size <= 64) {
    // The second tile is for many queries. Narrow operands leave the registers for more blocks.
    const int most_blocks = card.shared_bytes_per_block >= kSharedForFiveBlocks ? 5 : 4;
    tiles.push_back({.mmas_m = is_narrow ? 1 : 2, .tile_n = 32, .blocks_per_sm = is_narrow ? most_blocks : 2});
    // The third is for long sequences, over which half as many reads of shared memory outweigh occupancy. It leaves
    // no registers for a score function that loads.
    if (is_narrow && tiles.front().tile_n == 64 && routine.column_bytes == 0)
      tiles.push_back({.mmas_m = 2, .blocks_per_sm = 2});
  } else if (is_narrow && card.chip->features.cp_async) {
    // Moving the queries to shared memory frees the registers for twice the rows, or for twice the keys, which then
    // need the room of both stages.
    const Sm80AttentionTile tall{.mmas_m = 2, .tile_n = 32, .queries_in = QueriesIn::kSharedMemory, .blocks_per_sm = 2};
    const Sm80AttentionTile wide{.stages = 1, .queries_in = QueriesIn::kSharedMemory, .blocks_per_sm = 2};
    const bool reloads_queries = tiles.front().queries_in == QueriesIn::kGlobalMemory;
    if (size <= 128) {
      const bool loads_little = routine.bias_bytes == 0 && routine.column_bytes <= kBytesOfOneLoad;
      if (routine.has_blocks && loads_little && fits_twice(routine, tall)) tiles.push_back(tall);
    } else if (fits_twice(routine, wide) ||
               (reloads_queries && shared_bytes(routine, wide) <= card.shared_bytes_per_block)) {
      tiles.front() = wide;
    }
  }
  return tiles;
}

int add_source(AttentionRoutine& routine, const Sm80AttentionTile& tile, std::string_view traits) {
  constexpr std::array kPlaces{"kRegisters", "kSharedMemory", "kGlobalMemory"};
  return routine.add_variant(
      "sm80_attention.cuh", "AttentionProblem problem;\n  AttentionOperands operands;",
      fmt::format("{}, {}", tile.warps * kWarpSize, tile.blocks_per_sm),
      fmt::format("  Sm80Attention<{}, {}, {}, {}, {}, QueriesIn::{}, {}>::{}(args);\n", traits, tile.warps,
                  tile.mmas_m, tile.tile_n, tile.stages, kPlaces.at(static_cast<int>(tile.queries_in)), tile.may_split,
                  tile.is_persistent ? "run_persistent" : "run"));
}

class Sm80AttentionKernel final : public AttentionKernel {
 public:
  Sm80AttentionKernel(AttentionRoutine& routine, bool yields_large_problems)
      : routine_(routine),
        tiles_(yields_large_problems ? std::vector{first_tile(routine)} : tiles_for_all_sizes(routine)) {
    routine.detail = fmt::format("{} mma.sync", routine.operand.name);
    const Sm80AttentionTile plain = tiles_.front();
    Sm80AttentionTile& first = tiles_.front();
    first.may_split = routine.may_split();
    first.is_persistent = !yields_large_problems && routine.masks_by_query() && fits_twice(routine, first);
    for (const Sm80AttentionTile& tile : tiles_) {
      const int bytes = shared_bytes(routine, tile);
      variants.push_back(
          {.source = add_source(routine, tile, "Traits"),
           .tile_m = tile.tile_m(),
           .threads = tile.warps * kWarpSize,
           .shared_bytes = bytes,
           .split_blocks_per_sm = tile.may_split ? std::min(routine.blocks_that_fit(bytes), kSureBlocksPerSm) : 0});
    }
    // A large head's second tile takes this source's share of the time to compile.
    if (routine.has_blocks && !has_long_tile_alone())
      few_keys_source_ = add_source(routine, plain, "WithoutBlocks<Traits>");
  }

  std::optional<int> choose_variant(Frame& frame) const override {
    const int tile_m = variants.front().tile_m;
    const bool is_large =
        routine_.queries(frame) > tile_m && routine_.work_items(frame, 2 * tile_m) >= routine_.card().multiprocessors;
    if (!is_large || pairs_work(frame)) return 0;
    const bool is_long =
        length(frame) >= kLongSequence && routine_.work_items(frame, 2 * tile_m) >= 2 * routine_.card().multiprocessors;
    if (is_long) return static_cast<int>(variants.size()) - 1;
    return variants.size() > 1 && !has_long_tile_alone() ? 1 : 0;
  }

  void complete(Frame& frame, const Control& control, int variant, const AttentionProblem& problem,
                Launch& launch) const override {
    if (variant == 0 && few_keys_source_ && problem.keys <= kFewKeys) launch.variant = *few_keys_source_;
    if (variant == 0 && problem.splits == 1 && pairs_work(frame)) spread_evenly(launch);
    routine_.write_arguments(frame, control, launch, problem, routine_.operands(frame));
  }

 private:
  std::int64_t length(Frame& frame) const { return std::min(routine_.queries(frame), routine_.keys(frame)); }
  int slots() const { return kSureBlocksPerSm * routine_.card().multiprocessors; }
  /// Whether the second tile is a large head's, which suits only long sequences.
  bool has_long_tile_alone() const { return tiles_.size() == 2 && tiles_[1].queries_in == QueriesIn::kSharedMemory; }

  /// If all the tiles of queries start at once, none is left to fill in behind the short ones, and a multiprocessor
  /// that gets several long ones ends last. A block then takes a long one and a short one instead.
  bool pairs_work(Frame& frame) const {
    const std::int64_t items = routine_.work_items(frame, variants.front().tile_m);
    return tiles_.front().is_persistent && length(frame) >= kUnevenSequence && items > slots() && items <= 2 * slots();
  }

  void spread_evenly(Launch& launch) const {
    launch.grid[0] = std::min<unsigned>(launch.grid[0], slots());
    // Blocks that start under the kernel before go wherever there is room. This leaves none for one too many.
    const Chip& chip = *routine_.card().chip;
    if (chip.features.programmatic_dependent_launch && !launch.shares_gpu)
      launch.shared_bytes = std::max<int>(launch.shared_bytes, chip.shared_bytes_per_sm() / (kSureBlocksPerSm + 1));
  }

  const AttentionRoutine& routine_;
  std::vector<Sm80AttentionTile> tiles_;
  /// The first tile, applying the mask to every score. Its code is shorter, and a run that is so brief waits for code.
  std::optional<int> few_keys_source_;
};

}  // namespace

bool sm80_attention_fits(const Card& card, const OperandTraits& operand, HeadSizes sizes) {
  const Sm80AttentionTile least{.tile_n = kLeastTileN, .queries_in = usual_place_of_queries(card, operand, sizes)};
  return operand.uses_tensor_cores() &&
         least.shared_bytes(operand, sizes, kMostColumnBytes) <= card.shared_bytes_per_block;
}

std::unique_ptr<AttentionKernel> make_sm80_attention(AttentionRoutine& routine, bool yields_large_problems) {
  return std::make_unique<Sm80AttentionKernel>(routine, yields_large_problems);
}

}  // namespace steppe::cuda
