// Attention on Hopper: sm90_attention.cuh where TMA can load the operands and there is enough work, and otherwise the
// mma.sync kernel, which starts sooner.
#include "cuda/kernels/attention/sm80/family.h"

#include <fmt/format.h>

#include <algorithm>

#include "cuda/driver/tensor_maps.h"
#include "cuda/kernels/attention/sm90/sm90_attention_layout.cuh"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

/// Fewer scores than this, for each multiprocessor, do not repay the pipeline's start.
constexpr std::int64_t kLeastScoresPerSm = 6000;

/// A block that has its multiprocessor to itself, as in decoding, gets through this many keys sooner by TMA.
constexpr int kManyKeys = 512;

/// The most stages that fit, if two of keys and values do.
std::optional<Sm90AttentionTile> with_stages(Sm90AttentionTile tile, int head_size, int value_size, const Card& card) {
  for (const auto& [query_stages, key_stages] : {std::pair{2, 3}, {2, 2}, {1, 2}}) {
    tile.query_stages = query_stages;
    tile.key_stages = key_stages;
    if (tile.shared_bytes(head_size, value_size) <= card.shared_bytes_per_block) return tile;
  }
  return std::nullopt;
}

std::vector<Sm90AttentionTile> attention_tiles_for(int head_size, int value_size, const Card& card) {
  std::vector<Sm90AttentionTile> tiles;
  const auto add = [&](const Sm90AttentionTile& tile) {
    const auto fitted = with_stages(tile, head_size, value_size, card);
    if (fitted) tiles.push_back(*fitted);
    return fitted.has_value();
  };
  // The scores, their weights and the results must all fit the registers.
  int tile_n = value_size <= 160 ? 128 : 64;
  while (tile_n >= 32 && !add({.warpgroups = 2, .tile_n = tile_n})) tile_n /= 2;
  if (value_size <= 64) add({.warpgroups = 3, .tile_n = 128});
  return tiles;
}

class Sm90AttentionRoutine final : public Sm80AttentionRoutine {
 public:
  /// `batch_axes` are those whose extent is not 1, from the innermost.
  Sm90AttentionRoutine(const Plan& plan, const Kernel& kernel, const Axes& batch_axes)
      : Sm80AttentionRoutine(plan, kernel, true), first_variant_(static_cast<int>(sources.size())) {
    if (!is_aligned_) return;
    detail = fmt::format("{} wgmma", operand_.name);
    for (const int axis : batch_axes) {
      BatchAxis& own = batch_axes_.emplace_back(BatchAxis{want(kernel.head.dim(axis))});
      for (std::size_t i = 0; i < own.strides.size(); ++i)
        own.strides.at(i) = want(kernel.operands[i].value().strides[axis]);
    }
    tiles_ = attention_tiles_for(head_size_, value_size_, card_);
    for (const Sm90AttentionTile& tile : tiles_) {
      add_source({.header = "sm90_attention.cuh",
                  .members = "TensorMap maps[3];\n  AttentionProblem problem;\n  Sm90AttentionBatch batch;",
                  .support = support_,
                  .bounds = fmt::format("{}, 1", tile.threads()),
                  .body = fmt::format("  Sm90Attention<Traits, {}, {}, {}, {}>(args).run({}.maps);\n", tile.warpgroups,
                                      tile.tile_n, tile.query_stages, tile.key_stages, parameter_name())});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    if (is_empty(frame)) return false;
    const int chosen = steps_forward(frame) ? choose_tile(frame) : -1;
    if (chosen < 0) return Sm80AttentionRoutine::prepare(frame, control, launch);
    const Sm90AttentionTile& tile = tiles_[chosen];
    const AttentionProblem problem = problem_in(frame, tile.tile_m());
    Sm90AttentionBatch batch{.work_items = static_cast<int>(work_items(problem))};
    for (std::size_t axis = 0; axis < std::min(batch_axes_.size(), std::size(batch.extents)); ++axis)
      batch.extents[axis] = divisor_for(get(frame, batch_axes_[axis].extent));
    const std::array maps{map_of(frame, 0, head_size_, problem.queries, tile.tile_m(), batch),
                          map_of(frame, 1, head_size_, problem.keys, tile.tile_n, batch),
                          map_of(frame, 2, value_size_, problem.keys, tile.tile_n, batch)};
    launch.variant = first_variant_ + chosen;
    launch.grid = {static_cast<unsigned>(std::min(batch.work_items, card_.multiprocessors)), 1, 1};
    launch.block = {static_cast<unsigned>(tile.threads()), 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = tile.shared_bytes(head_size_, value_size_);
    write_arguments(frame, control, launch, maps, problem, batch);
    return true;
  }

 private:
  struct BatchAxis {
    Wanted extent = 0;
    std::array<Wanted, 3> strides{};
  };

  bool steps_forward(Frame& frame) const {
    const auto is_forward = [&](Wanted stride) { return get(frame, stride) >= 0; };
    return std::ranges::all_of(row_strides_, [&](Wanted stride) { return get(frame, stride) > 0; }) &&
           std::ranges::all_of(batch_axes_,
                               [&](const BatchAxis& axis) { return std::ranges::all_of(axis.strides, is_forward); });
  }

  /// -1 for the mma.sync kernel.
  int choose_tile(Frame& frame) const {
    const AttentionProblem rows = problem_in(frame, 64);
    if (tiles_.empty() || rows.keys == 0) return -1;
    if (is_forced_) return static_cast<int>(forced_tile() % sources.size()) - first_variant_;
    const bool is_large =
        rows.queries > 64 && work_items(rows) * 64 * rows.keys >= kLeastScoresPerSm * card_.multiprocessors;
    if (!is_large && (rows.keys < kManyKeys || work_items(rows) > card_.multiprocessors)) return -1;
    // A third warpgroup hides more of the softmax, if its rows are not wasted.
    const auto time = [&](const Sm90AttentionTile& tile) {
      return static_cast<double>(divide_up(work_items(problem_in(frame, tile.tile_m())), card_.multiprocessors)) *
             (tile.warpgroups + 0.8);
    };
    return static_cast<int>(std::ranges::min_element(tiles_, {}, time) - tiles_.begin());
  }

  TensorMapBytes map_of(Frame& frame, int matrix, int columns, int rows, int box_rows,
                        Sm90AttentionBatch& batch) const {
    const auto row_bytes = static_cast<cuuint64_t>(get(frame, row_strides_.at(matrix))) * operand_.bytes();
    std::array<cuuint64_t, 5> extents{static_cast<cuuint64_t>(columns), static_cast<cuuint64_t>(rows), 1, 1, 1};
    std::array<cuuint64_t, 4> stride_bytes{row_bytes, row_bytes, row_bytes, row_bytes};
    for (std::size_t axis = 0; axis < batch_axes_.size(); ++axis) {
      const std::int64_t stride = get(frame, batch_axes_[axis].strides.at(matrix));
      if (stride == 0) continue;
      batch.steps[matrix][axis] = 1;
      extents.at(axis + 2) = get(frame, batch_axes_[axis].extent);
      stride_bytes.at(axis + 1) = stride * operand_.bytes();
    }
    const std::array<cuuint32_t, 5> box{kPanelElements, static_cast<cuuint32_t>(box_rows), 1, 1, 1};
    const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
    return encode_tiled({.address = address_of(frame, operands_.at(matrix)),
                         .type = operand_.tensor_map_type,
                         .element_bytes = operand_.bytes(),
                         .extents = extents,
                         .stride_bytes = stride_bytes,
                         .steps = steps,
                         .swizzle_bytes = kPanelBytes},
                        box);
  }

  int first_variant_;
  std::vector<BatchAxis> batch_axes_;
  std::vector<Sm90AttentionTile> tiles_;
};

class Sm90AttentionFamily final : public Sm80AttentionFamily {
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    Axes batch_axes;
    for (int axis = kernel.head.rank() - 2; axis-- > 0;) {
      if (kernel.head.dim(axis) != 1) batch_axes.push_back(axis);
    }
    const bool is_small = kernel.head.dim(-2).range().high <= 64 &&
                          kernel.head->inputs[prim::Attention::kKeys].dim(-2).range().high < kManyKeys;
    // wgmma takes N-major values only in 16 bits.
    const OperandTraits& operand =
        card_of(plan.target).operand(kernel.head.dtype(), plan.target.precision_of(kernel.head->sources));
    if (operand.bytes() * kPanelElements != kPanelBytes || batch_axes.size() > kMaxAttentionBatchAxes || is_small)
      return Sm80AttentionFamily::make_routine(plan, kernel);
    return std::make_unique<Sm90AttentionRoutine>(plan, kernel, batch_axes);
  }
};

}  // namespace

const AttentionFamily& sm90_attention_family() {
  static const Sm90AttentionFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
