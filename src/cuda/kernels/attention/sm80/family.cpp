#include "cuda/kernels/attention/sm80/family.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

constexpr int kMaxHeadSize = 512;
/// With one float32 head of 256, the kernel took twice as long as the separate products and softmax.
constexpr int kMaxFloat32HeadSize = 128;
constexpr int kLeastTileN = 16;
/// Leaves room for three blocks on a multiprocessor of a large chip.
constexpr int kSharedBudget = 72 * 1024;
/// What a score function is assumed to load for each key, before it is generated.
constexpr int kMostColumnBytes = 256;

}  // namespace

Sm80AttentionRoutine::Sm80AttentionRoutine(const Plan& plan, const Kernel& kernel, bool yields_large_problems)
    : AttentionRoutine(plan, kernel) {
  detail = fmt::format("{} mma.sync", operand_.name);
  const AttentionStage stage{.element_bytes = operand_.bytes(), .head_size = head_size_, .value_size = value_size_};
  bytes_per_key_ = kAttentionStages * stage.bytes_per_key(column_bytes_);
  const int tile_n = 64 * bytes_per_key_ <= std::min(kSharedBudget, card_.shared_bytes_per_block) ? 64
                     : 32 * bytes_per_key_ <= card_.shared_bytes_per_block                        ? 32
                                                                                                  : kLeastTileN;
  tiles_ = {{.tile_n = tile_n}};
  if (is_aligned_ && !yields_large_problems && head_size_ <= 64 && value_size_ <= 64) {
    // The second tile is for many queries. Narrow operands leave the registers for more blocks.
    tiles_.push_back(operand_.bytes() <= 2 ? Tile{.tile_n = 32, .mmas_m = 1, .blocks_per_sm = 5}
                                           : Tile{.tile_n = 32, .mmas_m = 2, .blocks_per_sm = 2});
  }
  for (const Tile& tile : tiles_) {
    add_source({.header = "sm80_attention.cuh",
                .members = "AttentionProblem problem;\n  AttentionOperands operands;",
                .support = support_,
                .bounds = fmt::format("{}, {}", kAttentionThreads, tile.blocks_per_sm),
                .body = fmt::format("  Sm80Attention<Traits, {}, {}>(args).run();\n", tile.tile_n, tile.mmas_m)});
  }
}

bool Sm80AttentionRoutine::prepare(Frame& frame, const Control& control, Launch& launch) const {
  if (is_empty(frame)) return false;
  AttentionOperands operands;
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    operands.bases[i] = address_of(frame, operands_.at(i));
    operands.row_strides[i] = get(frame, row_strides_.at(i));
  }
  const int tile_m = tiles_.front().tile_m();
  const AttentionProblem paired = problem_in(frame, 2 * tile_m);
  const bool is_large = paired.queries > tile_m && work_items(paired) >= card_.multiprocessors;
  launch.variant = static_cast<int>((is_forced_ ? forced_tile() : is_large) % tiles_.size());
  const Tile& tile = tiles_[launch.variant];
  const AttentionProblem problem = problem_in(frame, tile.tile_m());
  launch.grid = {static_cast<unsigned>(work_items(problem)), 1, 1};
  launch.block = {kAttentionThreads, 1, 1};
  launch.cluster = 1;
  launch.shared_bytes = tile.tile_n * bytes_per_key_;
  write_arguments(frame, control, launch, problem, operands);
  return true;
}

bool Sm80AttentionFamily::accepts(const Card& card, const OperandTraits& operand, const Dim& head_size,
                                  const Dim& value_size) const {
  const int most = operand.dtype == DType::kFloat32 ? kMaxFloat32HeadSize : kMaxHeadSize;
  const auto fits = [&](const Dim& size) { return size.is_constant() && size.offset() > 0 && size.offset() <= most; };
  if (!operand.uses_tensor_cores() || !fits(head_size) || !fits(value_size)) return false;
  const AttentionStage stage{.element_bytes = operand.bytes(),
                             .head_size = static_cast<int>(head_size.offset()),
                             .value_size = static_cast<int>(value_size.offset())};
  return kAttentionStages * kLeastTileN * stage.bytes_per_key(kMostColumnBytes) <= card.shared_bytes_per_block;
}

OperandLayout Sm80AttentionFamily::layout_of(int input) const {
  using enum prim::Attention::Operand;
  return {.is_direct = input == kQueries || input == kKeys || input == kValues};
}

std::unique_ptr<GeneratedRoutine> Sm80AttentionFamily::make_routine(const Plan& plan, const Kernel& kernel) const {
  return std::make_unique<Sm80AttentionRoutine>(plan, kernel);
}

const AttentionFamily& sm80_attention_family() {
  static const Sm80AttentionFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
