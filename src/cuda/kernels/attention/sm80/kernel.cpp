// Attention by mma.sync, on any chip: sm80_attention.cuh.
#include <fmt/format.h>

#include <algorithm>

#include "cuda/kernels/attention/routine.h"
#include "cuda/kernels/attention/sm80/sm80_attention_layout.cuh"

namespace steppe::cuda {
namespace {

constexpr int kLeastTileN = 16;
/// Leaves room for three blocks on a multiprocessor of a large chip.
constexpr int kSharedBudget = 72 * 1024;
/// With less, a multiprocessor is one that has few tensor cores for its registers, and four blocks keep them busy.
constexpr int kSharedForFiveBlocks = 128 * 1024;
constexpr int kLongSequence = 512;
/// A tile or two holds so many, which leaves little to skip.
constexpr int kFewKeys = 128;
/// The registers allow so many blocks of the first tile on a multiprocessor, whatever the head.
constexpr int kSureBlocksPerSm = 2;
/// What a score function is assumed to load for each key, before it is generated.
constexpr int kMostColumnBytes = 256;

struct Sm80AttentionTile {
  int tile_n = 64;  ///< Keys.
  /// For each warp. Two halve the reads of shared memory.
  int mmas_m = 1;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 1;
  bool may_split = false;
};

int bytes_per_key(const Card& card, const OperandTraits& operand, HeadSizes sizes, int column_bytes) {
  const AttentionStage stage{.element_bytes = operand.bytes(),
                             .head_size = sizes.head,
                             .value_size = sizes.value,
                             .has_cp_async = card.chip->features.cp_async};
  return kAttentionStages * stage.bytes_per_key(std::max(column_bytes, 1));
}

int add_source(AttentionRoutine& routine, const Sm80AttentionTile& tile, std::string_view traits) {
  return routine.add_variant(
      "sm80_attention.cuh", "AttentionProblem problem;\n  AttentionOperands operands;",
      fmt::format("{}, {}", kAttentionThreads, tile.blocks_per_sm),
      fmt::format("  Sm80Attention<{}, {}, {}, {}>(args).run();\n", traits, tile.tile_n, tile.mmas_m, tile.may_split));
}

class Sm80AttentionKernel final : public AttentionKernel {
 public:
  Sm80AttentionKernel(AttentionRoutine& routine, bool yields_large_problems) : routine_(routine) {
    routine.detail = fmt::format("{} mma.sync", routine.operand.name);
    const int key_bytes = bytes_per_key(routine.card(), routine.operand, routine.sizes, routine.column_bytes);
    const int room = routine.card().shared_bytes_per_block;
    const int tile_n = 64 * key_bytes <= std::min(kSharedBudget, room) ? 64 : 32 * key_bytes <= room ? 32 : kLeastTileN;
    std::vector<Sm80AttentionTile> tiles{{.tile_n = tile_n, .may_split = routine.may_split()}};
    if (routine.is_aligned && !yields_large_problems && routine.sizes.head <= 64 && routine.sizes.value <= 64) {
      // The second tile is for many queries. Narrow operands leave the registers for more blocks.
      const bool is_narrow = routine.operand.bytes() <= 2;
      const int most_blocks = routine.card().shared_bytes_per_block >= kSharedForFiveBlocks ? 5 : 4;
      tiles.push_back({.tile_n = 32, .mmas_m = is_narrow ? 1 : 2, .blocks_per_sm = is_narrow ? most_blocks : 2});
      // The third is for long sequences, over which half as many reads of shared memory outweigh occupancy. It leaves
      // no registers for a score function that loads.
      if (is_narrow && tile_n == 64 && routine.column_bytes == 0)
        tiles.push_back({.tile_n = 64, .mmas_m = 2, .blocks_per_sm = 2});
    }
    for (const Sm80AttentionTile& tile : tiles) {
      const int blocks = std::min(routine.blocks_that_fit(tile.tile_n * key_bytes), kSureBlocksPerSm);
      variants.push_back({.source = add_source(routine, tile, "Traits"),
                          .tile_m = kAttentionWarps * 16 * tile.mmas_m,
                          .threads = kAttentionThreads,
                          .shared_bytes = tile.tile_n * key_bytes,
                          .split_blocks_per_sm = tile.may_split ? blocks : 0});
    }
    if (routine.has_blocks) few_keys_source_ = add_source(routine, {.tile_n = tile_n}, "WithoutBlocks<Traits>");
  }

  std::optional<int> choose_variant(Frame& frame) const override {
    const int tile_m = variants.front().tile_m;
    const bool is_large =
        routine_.queries(frame) > tile_m && routine_.work_items(frame, 2 * tile_m) >= routine_.card().multiprocessors;
    if (!is_large || variants.size() == 1) return 0;
    const bool is_long = std::min(routine_.queries(frame), routine_.keys(frame)) >= kLongSequence &&
                         routine_.work_items(frame, 2 * tile_m) >= 2 * routine_.card().multiprocessors;
    return is_long ? static_cast<int>(variants.size()) - 1 : 1;
  }

  void complete(Frame& frame, const Control& control, int variant, const AttentionProblem& problem,
                Launch& launch) const override {
    if (variant == 0 && few_keys_source_ && problem.keys <= kFewKeys) launch.variant = *few_keys_source_;
    routine_.write_arguments(frame, control, launch, problem, routine_.operands(frame));
  }

 private:
  const AttentionRoutine& routine_;
  /// The first tile, applying the mask to every score. Its code is shorter, and a run that is so brief waits for code.
  std::optional<int> few_keys_source_;
};

}  // namespace

bool sm80_attention_fits(const Card& card, const OperandTraits& operand, HeadSizes sizes) {
  return operand.uses_tensor_cores() &&
         kLeastTileN * bytes_per_key(card, operand, sizes, kMostColumnBytes) <= card.shared_bytes_per_block;
}

std::unique_ptr<AttentionKernel> make_sm80_attention(AttentionRoutine& routine, bool yields_large_problems) {
  return std::make_unique<Sm80AttentionKernel>(routine, yields_large_problems);
}

}  // namespace steppe::cuda
