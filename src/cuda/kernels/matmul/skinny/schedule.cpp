#include "cuda/kernels/matmul/skinny/schedule.h"

#include <algorithm>

#include "base/fail.h"
#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda::skinny {
namespace {

constexpr int kMostLogWarpsK = 3;
static_assert(1 << kMostLogWarpsK == kSkinnyWarps);
/// Four of these leave room for four blocks on a large chip.
constexpr int kStageBytes = 12 << 10;
/// Two of these fit a multiprocessor of a large chip.
constexpr int kMostBytesOfManyRows = 112 << 10;
/// With more rows, a narrow tile would read more of them than of the weight.
constexpr int kMostRowsOfNarrowTiles = 4;
/// Up to those rows, a tile is narrow enough for so many blocks on each multiprocessor. An H200 lost with 1 and with 4.
constexpr std::int64_t kBlocksPerSm = 2;
/// A block that needs no more asks for all its operands at once. An H200 lost with half of this.
constexpr std::int64_t kMostResidentBytes = 96 << 10;

int weight_bytes(const SkinnyFormat& format, const Variant& variant, int depth) {
  return kSkinnyWarps * variant.panels * depth * (format.weight_bytes() + format.all_scale_bytes());
}

Variant with_stages_that_fit(Variant variant, const SkinnyFormat& format, const Card& card) {
  const int stage = weight_bytes(format, variant, 1) + variant.tile_m() * format.row_pitch(1);
  const int room = std::min(card.chip->shared_kibibytes << 10, kMostBytesOfManyRows) - kSkinnyHeadBytes;
  variant.stages = std::clamp(room / stage, 2, variant.stages);
  return variant;
}

std::int64_t tiles_n(const Extents& extents, int tile_n) {
  std::int64_t tiles = 0;
  for (const int n : extents.columns) tiles += divide_up(n, tile_n);
  return tiles;
}

int staged_rows(const Extents& extents, const Variant& variant) {
  return variant.mmas_m > 1 || extents.m > variant.tile_m() ? variant.tile_m() : static_cast<int>(extents.m);
}

Schedule schedule_at_depth(const Extents& extents, const Variant& variant, int log_warps_k, int depth) {
  const SkinnyFormat& format = extents.format;
  const int rows = staged_rows(extents, variant);
  const int stage_steps = depth << log_warps_k;
  const int stage_row_bytes = stage_steps * format.step_k() * format.element_bytes;
  Schedule schedule;
  SkinnyProblem& p = schedule.problem;
  p.steps = static_cast<int>(divide_up(extents.k, format.step_k()));
  p.log_warps_k = log_warps_k;
  p.depth = depth;
  p.stages = static_cast<int>(divide_up(p.steps, stage_steps));
  const int slots = std::min(p.stages, variant.stages);
  p.weight_stage_bytes = weight_bytes(format, variant, depth);
  p.panel_bytes = p.weight_stage_bytes / (kSkinnyWarps * variant.panels);
  p.rows_offset = kSkinnyHeadBytes + slots * p.weight_stage_bytes;
  p.normalizes = extents.normalizes ? 1 : 0;
  p.row_pitch = format.row_pitch(extents.normalizes ? p.steps : stage_steps);
  p.row_stage_bytes = extents.normalizes ? stage_row_bytes : rows * p.row_pitch;
  p.stage_vectors.value = stage_row_bytes / kVectorBytes;
  const int result_bytes = (16 << log_warps_k) * skinny_result_pitch(variant.tile_n(log_warps_k)) * 4;
  schedule.shared_bytes = std::max(p.rows_offset + (extents.normalizes ? 1 : slots) * rows * p.row_pitch, result_bytes);
  return schedule;
}

/// One stage, if the card holds all the blocks so. Nothing then waits for memory but the rows.
Schedule schedule_of_tile(const Extents& extents, const Variant& variant, int log_warps_k, std::int64_t blocks,
                          const Card& card) {
  const SkinnyFormat& format = extents.format;
  const auto all = static_cast<int>(divide_up(divide_up(extents.k, format.step_k()), 1 << log_warps_k));
  const auto rows = staged_rows(extents, variant);
  const int round = weight_bytes(format, variant, 1) + rows * format.row_pitch(1 << log_warps_k);
  const std::int64_t share = card.chip->shared_bytes_per_sm() / divide_up(blocks, std::max(card.multiprocessors, 1));
  const bool is_resident = std::int64_t{round} * all <= std::min(share - kSharedReservedPerBlock, kMostResidentBytes);
  return schedule_at_depth(extents, variant, log_warps_k, is_resident ? all : std::clamp(kStageBytes / round, 1, all));
}

}  // namespace

std::vector<Variant> variants_for(const SkinnyFormat& format, const Dim& rows, const Card& card) {
  std::vector<Variant> variants;
  if (format.has_codes() && rows.range().high > 32) variants.push_back({.mmas_m = 4, .panels = 4, .blocks_per_sm = 2});
  if (format.has_codes()) variants.push_back({.panels = 4});
  variants.emplace_back();
  for (Variant& variant : variants) variant = with_stages_that_fit(variant, format, card);
  return variants;
}

Schedule choose_schedule(const Extents& extents, std::span<const Variant> variants, const Card& card,
                         std::int64_t forced) {
  const std::int64_t enough =
      extents.m <= kMostRowsOfNarrowTiles ? kBlocksPerSm * card.multiprocessors : card.multiprocessors * 3 / 4;
  std::optional<Schedule> chosen;
  std::int64_t fitting = 0;
  for (int index = 0; index < variants.size(); ++index) {
    const Variant& variant = variants[index];
    if (variant.mmas_m > 1 && (extents.normalizes || (forced < 0 && 2 * extents.m <= variant.tile_m()))) continue;
    for (int log_warps_k = 0; log_warps_k <= kMostLogWarpsK; ++log_warps_k) {
      const std::int64_t blocks =
          divide_up(extents.m, variant.tile_m()) * tiles_n(extents, variant.tile_n(log_warps_k));
      if (forced < 0 && chosen && (chosen->blocks >= enough || blocks <= chosen->blocks)) continue;
      const Schedule schedule = schedule_of_tile(extents, variant, log_warps_k, blocks, card);
      if (schedule.shared_bytes > card.shared_bytes_per_block || (forced >= 0 && fitting++ > forced)) continue;
      chosen = schedule;
      chosen->variant = index;
      chosen->blocks = blocks;
    }
  }
  expect(chosen.has_value(), "some skinny tile fits shared memory");
  if (forced >= fitting) return choose_schedule(extents, variants, card, forced % fitting);

  SkinnyProblem& p = chosen->problem;
  const Variant& variant = variants[chosen->variant];
  p.m = static_cast<int>(extents.m);
  p.k = extents.k;
  p.stage_vectors = divisor_for(p.stage_vectors.value);
  p.tiles_m = divisor_for(divide_up(extents.m, variant.tile_m()));
  int first_tile = 0;
  for (std::size_t i = 0; i < extents.columns.size(); ++i) {
    p.weights[i] = {.n = extents.columns[i], .first_tile = first_tile};
    first_tile += static_cast<int>(divide_up(extents.columns[i], variant.tile_n(p.log_warps_k)));
  }
  return *chosen;
}

}  // namespace steppe::cuda::skinny
