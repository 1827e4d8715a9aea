// What is compiled into one variant of the mma.sync kernel.
#pragma once

#include "prelude.cuh"
#include "sm80_layout.cuh"

namespace steppe {

template <OperandType kOperand, int... kTileMembers>
struct Sm80Config {
  using Element = typename ElementOf<kOperand>::Type;
  using Sum = SumOf<kOperand>;
  static constexpr OperandType kType = kOperand;
  static constexpr bool kUsesTensorCores = kType != OperandType::kFloat32;
  /// The elements in a vector.
  static constexpr int kLanes = kVectorBytes / sizeof(Element);

  static constexpr Sm80Tile kTile{kTileMembers...};
  static constexpr int kResultLanes = result_lanes(sizeof(Element), kTile.gives_codes != 0);
  static constexpr bool kPromotes = kTile.promotes != 0;
  static constexpr int kWarpsM = kTile.warps_m, kWarpsN = kTile.warps_n, kWarpsK = kTile.warps_k;
  static constexpr int kMmasM = kTile.mmas_m, kMmasN = kTile.mmas_n;
  static constexpr int kTileM = kTile.tile_m(), kTileN = kTile.tile_n();
  static constexpr int kTileK = kTile.tile_k_bytes() / sizeof(Element);
  static constexpr int kThreads = kTile.threads();
  static constexpr int kStages = kTile.stages, kSliceKBytes = kTile.slice_k_bytes;
  static constexpr int kMostRegisters = kTile.most_registers();
  static constexpr int kSliceBytes = kTile.slice_bytes(), kStageBytes = kTile.stage_bytes();

  /// Of one instruction's 16 by 8, a thread holds two adjacent columns in each of two rows, 8 apart.
  using Accumulators = Sum[kMmasM][kMmasN][4];

  /// Which accumulators of its warp a thread holds: the quotient by 4 gives their rows, and the remainder their
  /// columns. Shared memory serves 16-byte loads in half the time if each lane reads what the one 1 or 2 away does. So
  /// without tensor cores, which fix the order, four neighbours hold two rows by two columns.
  static STEPPE_DEVICE unsigned accumulator_lane() {
    const unsigned lane = threadIdx.x % kWarpSize;
    return kUsesTensorCores ? lane : lane / 8 * 8 + lane % 2 * 4 + lane / 2 % 4;
  }
};

}  // namespace steppe
