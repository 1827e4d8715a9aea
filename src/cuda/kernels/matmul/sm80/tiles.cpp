#include "cuda/kernels/matmul/sm80/tiles.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>

namespace steppe::cuda::sm80 {
namespace {

constexpr int kMostStages = 4;
/// Two stages of wide slices hide less latency than four of narrow ones.
constexpr int kLeastWideStages = 3;
/// For counters, addresses in shared memory and what is being computed. Loads through registers need more, and
/// computed operands more again.
constexpr int kLoopRegisters = 26;
constexpr int kLoadingRegisters = 8;
constexpr int kComputingRegisters = 16;
/// Turing's kernels for bytes spill sooner than those for halves.
constexpr int kLoadingRegistersOfBytes = 16;
constexpr int kLeastFmaOperands = 20;
/// From here on, two blocks of 96 by 192 have three stages of wide slices each.
constexpr int kLargeSharedBytes = 220 << 10;

constexpr Sm80Tile k32x32{.warps_k = 4};
constexpr Sm80Tile k64x64{.warps_m = 2, .warps_n = 2};
constexpr Sm80Tile k128x32{.warps_m = 4};

// On tensor cores. A warp's 64 by 64 or 48 by 96 needs one ldmatrix for every four products.
constexpr Sm80Tile k192x64{.warps_m = 4, .mmas_m = 3, .mmas_n = 8, .blocks_per_sm = 2};
constexpr Sm80Tile k128x128{.warps_m = 2, .warps_n = 2, .mmas_m = 4, .mmas_n = 8, .blocks_per_sm = 2};
constexpr Sm80Tile k256x128{.warps_m = 4, .warps_n = 2, .mmas_m = 4, .mmas_n = 8, .blocks_per_sm = 1};
constexpr Sm80Tile k128x256{.warps_m = 2, .warps_n = 4, .mmas_m = 4, .mmas_n = 8, .blocks_per_sm = 1};
constexpr Sm80Tile k96x192{.warps_m = 2, .warps_n = 2, .mmas_m = 3, .mmas_n = 12, .blocks_per_sm = 2};
constexpr Sm80Tile k192x192{.warps_m = 4, .warps_n = 2, .mmas_m = 3, .mmas_n = 12, .blocks_per_sm = 1};
/// For operands whose loaders take too many registers for `k128x128`.
constexpr Sm80Tile k96x128OfMmas{.warps_m = 2, .warps_n = 2, .mmas_m = 3, .mmas_n = 8, .blocks_per_sm = 2};
constexpr Sm80Tile k128x128OfEightWarps{.warps_m = 2, .warps_n = 4, .mmas_m = 4, .mmas_n = 4, .blocks_per_sm = 1};

// Without tensor cores.
constexpr Sm80Tile k96x64{.warps_n = 2, .warps_k = 2, .mmas_m = 6, .blocks_per_sm = 3};
constexpr Sm80Tile k96x128{.warps_n = 4, .mmas_m = 6, .blocks_per_sm = 2};

/// Gives tiles their slices, stages and occupancy.
class TileFitter {
 public:
  TileFitter(const OperandTraits& operand, const LoaderCost& a, const LoaderCost& b, const Card& card)
      : operand_(operand), a_(a), b_(b), card_(card) {}

  /// Nothing if its registers would spill, even with half as many blocks.
  std::optional<Sm80Tile> fit(Sm80Tile tile) const {
    if (operand_.uses_tensor_cores() && tile.warps_k == 1 && a_.uses_cp_async && b_.uses_cp_async) {
      Sm80Tile wide = tile;
      wide.slice_k_bytes = Sm80Tile::kWideSlice;
      wide.stages = stages_of(wide, wide.blocks_per_sm);
      if (wide.stages >= kLeastWideStages && registers_of(wide) <= wide.most_registers()) return wide;
    }
    while (tile.blocks_per_sm > 2 && registers_of(tile) > tile.most_registers()) --tile.blocks_per_sm;
    // A small tile is mostly for problems with few blocks, which gain more from stages than from occupancy.
    const bool prefers_stages = tile.warps_k > 2 || (!operand_.uses_tensor_cores() && tile.blocks_per_sm > 3);
    tile.stages = a_.uses_cp_async || b_.uses_cp_async ? stages_of(tile, prefers_stages ? 2 : tile.blocks_per_sm) : 2;
    const bool is_small = tile.accumulators() <= k64x64.accumulators();
    return is_small || registers_of(tile) <= tile.most_registers() ? std::optional(tile) : std::nullopt;
  }

 private:
  int stages_of(const Sm80Tile& tile, int blocks) const {
    const int reserved = card_.chip->shared_reserved_per_block();
    const int room = (card_.shared_bytes_per_block + reserved) / blocks - reserved;
    return std::clamp(room / tile.stage_bytes(), 2, kMostStages);
  }

  /// An estimate.
  int registers_of(const Sm80Tile& tile) const {
    const auto of_loader = [&](const LoaderCost& loader, int lines) {
      return lines * tile.tile_k_bytes() / kVectorBytes / tile.threads() * loader.registers_per_vector;
    };
    // Without tensor cores, the compiler keeps as few operands as it must.
    const int fragments = operand_.uses_tensor_cores() ? 4 * (tile.mmas_m + tile.mmas_n) : kLeastFmaOperands;
    const int loading =
        operand_.byte_product && !card_.chip->features.cp_async ? kLoadingRegistersOfBytes : kLoadingRegisters;
    return tile.accumulators() + fragments + of_loader(a_, tile.tile_m()) + of_loader(b_, tile.tile_n()) +
           kLoopRegisters + (a_.uses_cp_async && b_.uses_cp_async ? 0 : loading) +
           (a_.is_copied && b_.is_copied ? 0 : kComputingRegisters);
  }

  const OperandTraits& operand_;
  const LoaderCost& a_;
  const LoaderCost& b_;
  const Card& card_;
};

std::vector<Sm80Tile> largest_tiles_for(std::int64_t n, const OperandTraits& operand, bool is_k_major,
                                        const Card& card) {
  if (!operand.uses_tensor_cores()) return n <= 64 ? std::vector{k96x64} : std::vector{k96x128, k96x64};
  if (n <= 64) return {k192x64};
  if (n <= 128) return {k256x128};
  // These leave no registers for the addresses of MN-major fragments.
  if (is_k_major && n % k96x192.tile_n() == 0 && card.shared_bytes_per_block >= kLargeSharedBytes)
    return {k96x192, k192x192};
  return {k128x256};
}

}  // namespace

std::vector<Sm80Tile> tiles_for(std::int64_t n, const OperandTraits& operand, const LoaderCost& a, const LoaderCost& b,
                                const Card& card) {
  const TileFitter fitter(operand, a, b, card);
  std::vector<Sm80Tile> tiles;
  const auto offer = [&](const Sm80Tile& tile) {
    const std::optional<Sm80Tile> fitted = fitter.fit(tile);
    if (fitted) tiles.push_back(*fitted);
    return fitted.has_value();
  };
  offer(k32x32);
  offer(n <= 32 ? k128x32 : k64x64);
  if (n <= 32) return tiles;
  if (n > 64 && operand.uses_tensor_cores() && !offer(k128x128) && !offer(k96x128OfMmas)) offer(k128x128OfEightWarps);
  std::ranges::for_each(largest_tiles_for(n, operand, !a.is_mn_major && !b.is_mn_major, card), offer);
  return tiles;
}

int occupancy_of(const Sm80Tile& tile, const Card& card) {
  const int reserved = card.chip->shared_reserved_per_block();
  return std::clamp((card.shared_bytes_per_block + reserved) / (tile.shared_bytes() + reserved), 1, tile.blocks_per_sm);
}

std::string name_of(const Sm80Tile& tile) {
  return fmt::format("{}x{}/{}", tile.tile_m(), tile.tile_n(), tile.threads() / kWarpSize);
}

}  // namespace steppe::cuda::sm80
