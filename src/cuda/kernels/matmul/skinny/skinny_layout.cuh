// The skinny product's problem, tile and shared memory. Host and device both compile this file.
#pragma once

#include "launch.cuh"
#include "operand_types.cuh"

namespace steppe {

constexpr int kSkinnyWarps = 8;
constexpr int kSkinnyThreads = kSkinnyWarps * kWarpSize;
/// One launch takes so many products of one operand, as an attention's queries, keys and values.
constexpr int kMostSkinnyProducts = 3;
/// A thread holds an octet: so many neighbours along K, of a row or of a column.
constexpr int kOctet = 8;
/// The columns of one instruction, which are a panel of the weight.
constexpr int kPanelColumns = 8;
/// Of the epilogue.
constexpr int kSkinnyLanes = 4;
/// A step of quantised weights is this much of K, and one of floats this many bytes.
constexpr int kQuantizedStepK = 64;
constexpr int kFloatStepBytes = 128;
/// Shared memory starts with the warps' sums for a normalisation.
constexpr int kMostNormSums = 2;
constexpr int kSkinnyHeadBytes = 128;

/// How a weight lies in memory.
///
///     kColumns:  [column, k]
///     kWgmma:    [step, column, 128 bytes], in the wgmma kernel's order of columns and with its swizzle
///     kCodes:    [panel, step, round, lane, octet], with scales [panel, block, column, scale and perhaps zero point]
enum class SkinnyStorage : unsigned char { kColumns, kWgmma, kCodes };

struct SkinnyFormat {
  SkinnyStorage storage = SkinnyStorage::kColumns;
  int element_bytes = 2;
  // The rest is for codes.
  int bits = 0;
  /// Of one scale, with its zero point if it has one.
  int scale_bytes = 0;
  int blocks_per_step = 0;

  constexpr bool has_codes() const { return storage == SkinnyStorage::kCodes; }
  constexpr int step_k() const { return has_codes() ? kQuantizedStepK : kFloatStepBytes / element_bytes; }
  /// What a panel has for one step.
  constexpr int weight_bytes() const { return kPanelColumns * (has_codes() ? step_k() * bits / 8 : kFloatStepBytes); }
  constexpr int all_scale_bytes() const { return kPanelColumns * blocks_per_step * scale_bytes; }
  /// Of rows that hold so many steps. The padding puts two rows' octets on different banks.
  constexpr int row_pitch(int steps) const { return steps * step_k() * element_bytes + (element_bytes == 2 ? 64 : 16); }
};

struct SkinnyWeight {
  const char* data = nullptr;
  const char* scales = nullptr;
  /// The bytes from one column to the next, or for wgmma from step to step, or for codes between two panels' scales.
  long long pitch = 0;
  int n = 0;
  /// Its first, among the launch's tiles along N.
  int first_tile = 0;
};

/// A block's warps form a grid over N and K. In each stage, a warp takes `depth` steps of its panels.
///
///     shared memory:  | sums of a norm | weights of stage 0 | of stage 1 | ... | rows of stage 0 | of stage 1 | ...
///     weights:        [warp, panel] of | `depth` steps | their scales |
///
/// Rows that the block normalises itself lie whole. In the end, the warps' results overwrite everything.
struct SkinnyProblem {
  const char* x = nullptr;
  long long x_pitch = 0;  ///< In bytes.
  int m = 0;
  int k = 0;
  int steps = 0;
  int log_warps_k = 0;
  int depth = 0;
  int stages = 0;
  int panel_bytes = 0;
  int weight_stage_bytes = 0;
  int rows_offset = 0;
  int row_pitch = 0;
  int row_stage_bytes = 0;
  int normalizes = 0;
  int zero_point = 0;
  Divisor stage_vectors;  ///< In one row.
  Divisor steps_per_block;
  Divisor tiles_m;
  SkinnyWeight weights[kMostSkinnyProducts];
};

/// The results of one warp along K are [16, tile N], with padding.
constexpr int skinny_result_pitch(int tile_n) { return tile_n + 8; }

}  // namespace steppe
