// Attention on Hopper: sm90_attention.cuh, where TMA can load the operands and there is enough work. The mma.sync
// kernel starts sooner.
#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "cuda/driver/tensor_maps.h"
#include "cuda/kernels/attention/routine.h"
#include "cuda/kernels/attention/sm90/sm90_attention_layout.cuh"

namespace steppe::cuda {
namespace {

using enum prim::Attention::Operand;

/// Fewer scores than this, for each multiprocessor, do not repay the pipeline's start.
constexpr std::int64_t kLeastScoresPerSm = 6000;

/// A block that has its multiprocessor to itself, as in decoding, gets through this many keys sooner by TMA.
constexpr int kManyKeys = 512;

/// Of queries, keys and values, from the best. A tile of float32 queries may take over half of the shared memory.
using Stages = std::array<int, 3>;
constexpr std::array kStageChoices{Stages{2, 3, 3}, Stages{2, 2, 2}, Stages{1, 2, 2}, Stages{1, 2, 1}, Stages{1, 1, 1}};
constexpr std::size_t kStageChoicesOfHalves = 3;

/// The most stages that fit, and then the score function's columns if those fit too.
std::optional<Sm90AttentionTile> with_stages(Sm90AttentionTile tile, const AttentionRoutine& routine) {
  const auto fits = [&] {
    return tile.shared_bytes(routine.sizes.head, routine.sizes.value) <= routine.card().shared_bytes_per_block;
  };
  tile.element_bytes = routine.operand.bytes();
  const std::size_t choices = tile.transposes_values() ? kStageChoices.size() : kStageChoicesOfHalves;
  for (const Stages& stages : std::span(kStageChoices).first(choices)) {
    std::tie(tile.query_stages, tile.key_stages, tile.value_stages) = std::tuple_cat(stages);
    if (!fits()) continue;
    tile.column_bytes = routine.column_bytes;
    if (!fits()) tile.column_bytes = 0;
    return tile;
  }
  return std::nullopt;
}

std::vector<Sm90AttentionTile> attention_tiles_for(const AttentionRoutine& routine) {
  std::vector<Sm90AttentionTile> tiles;
  const auto add = [&](const Sm90AttentionTile& tile) {
    const auto fitted = with_stages(tile, routine);
    if (fitted) tiles.push_back(*fitted);
    return fitted.has_value();
  };
  if (routine.operand.dtype == DType::kFloat32) {
    // The keys of a tile are one panel of the transposed values.
    constexpr int kTileN = kPanelBytes / sizeof(float);
    if (!add({.warpgroups = 2, .tile_n = kTileN})) add({.warpgroups = 1, .tile_n = kTileN});
    return tiles;
  }
  // The scores, their biases, their weights and the results must all fit the registers.
  int tile_n = routine.sizes.value + 32 * routine.bias_bytes <= 160 ? 128 : 64;
  while (tile_n >= 32 && !add({.warpgroups = 2, .tile_n = tile_n})) tile_n /= 2;
  if (routine.sizes.value <= 64 && routine.bias_bytes == 0) add({.warpgroups = 3, .tile_n = 128});
  return tiles;
}

/// Those whose extent is not 1, from the innermost.
Axes batch_axes_of(const Kernel& kernel) {
  Axes axes;
  for (int axis = kernel.head.rank() - 2; axis-- > 0;) {
    if (kernel.head.dim(axis) != 1) axes.push_back(axis);
  }
  return axes;
}

class Sm90AttentionKernel final : public AttentionKernel {
 public:
  Sm90AttentionKernel(AttentionRoutine& routine, const Kernel& kernel)
      : routine_(routine), tiles_(attention_tiles_for(routine)) {
    routine.detail = fmt::format("{} wgmma", routine.operand.name);
    for (const int axis : batch_axes_of(kernel)) {
      BatchAxis& own = batch_axes_.emplace_back(BatchAxis{routine.want(kernel.head.dim(axis))});
      for (std::size_t i = 0; i < own.strides.size(); ++i)
        own.strides.at(i) = routine.want(kernel.operands[i].value().strides[axis]);
    }
    for (const Sm90AttentionTile& tile : tiles_) {
      // Three warpgroups have no registers to spare, and are for problems that fill the card.
      const bool may_split = routine.may_split() && tile.warpgroups < 3;
      const int source = routine.add_variant(
          "sm90_attention.cuh", "TensorMap maps[3];\n  AttentionProblem problem;\n  Sm90AttentionBatch batch;",
          fmt::format("{}, 1", tile.threads()),
          fmt::format("  Sm90Attention<Traits, {}, {}, {}, {}, {}, {}, {}, {}>(args).run({}.maps);\n", may_split,
                      tile.warpgroups, tile.tile_n, tile.query_stages, tile.key_stages, tile.value_stages,
                      tile.element_bytes, tile.column_bytes, routine.parameter_name()));
      variants.push_back({.source = source,
                          .tile_m = tile.tile_m(),
                          .threads = tile.threads(),
                          .shared_bytes = tile.shared_bytes(routine.sizes.head, routine.sizes.value),
                          .split_blocks_per_sm = may_split ? 1 : 0});
    }
    if (transposes_values()) {
      transposing_source_ = routine.add_variant(
          "sm90_attention_transpose.cuh", "ValueTransposition problem;", fmt::to_string(kTransposingThreads),
          "  transpose_values<Traits::kValueSize>(args.control, args.problem);\n");
    }
  }

  /// A tensor map steps only forward.
  bool can_run(Frame& frame) const override {
    const auto is_forward = [&](AttentionRoutine::Wanted stride) { return routine_.get(frame, stride) >= 0; };
    const auto are_forward = [&](const BatchAxis& axis) { return std::ranges::all_of(axis.strides, is_forward); };
    return routine_.keys(frame) > 0 && std::ranges::min(routine_.operands(frame).row_strides) > 0 &&
           std::ranges::all_of(batch_axes_, are_forward) &&
           (!transposes_values() || routine_.queries(frame) >= kLeastQueriesToTranspose);
  }

  std::optional<int> choose_variant(Frame& frame) const override {
    if (transposes_values()) return 0;
    const int multiprocessors = routine_.card().multiprocessors;
    const std::int64_t keys = routine_.keys(frame);
    const std::int64_t items = routine_.work_items(frame, 64);
    const bool is_large = routine_.queries(frame) > 64 && items * 64 * keys >= kLeastScoresPerSm * multiprocessors;
    if (!is_large && (keys < kManyKeys || items > multiprocessors)) return std::nullopt;
    // A third warpgroup hides more of the softmax, if its rows are not wasted.
    const auto time = [&](const Sm90AttentionTile& tile) {
      return static_cast<double>(divide_up(routine_.work_items(frame, tile.tile_m()), multiprocessors)) *
             (tile.warpgroups + 0.8);
    };
    return static_cast<int>(std::ranges::min_element(tiles_, {}, time) - tiles_.begin());
  }

  bool prepare_operands(Frame& frame, const Control& control, Launch& launch) const override {
    if (!transposes_values()) return false;
    const Matrices values = matrices_of(frame, kValues);
    const Matrices transposed = transposed_values(frame);
    ValueTransposition problem{.from = reinterpret_cast<const float*>(values.address),
                               .to = reinterpret_cast<float*>(transposed.address),
                               .keys = static_cast<int>(routine_.keys(frame)),
                               .key_groups = static_cast<int>(transposed.extents[0] / kTransposedKeyGroup),
                               .row_stride = values.strides[0]};
    problem.items = std::int64_t{problem.key_groups} * routine_.sizes.value;
    for (int axis = 0; axis < kMaxAttentionBatchAxes; ++axis) {
      problem.batch_extents[axis] = static_cast<int>(values.extents.at(axis + 2));
      problem.batch_strides[axis] = values.strides.at(axis + 1);
      problem.items *= problem.batch_extents[axis];
    }
    launch.variant = transposing_source_;
    launch.grid = {static_cast<unsigned>(divide_up(problem.items, kTransposingThreads)), 1, 1};
    launch.block = {kTransposingThreads, 1, 1};
    routine_.write_arguments(frame, control, launch, problem);
    return true;
  }

  void complete(Frame& frame, const Control& control, int variant, const AttentionProblem& problem,
                Launch& launch) const override {
    const Sm90AttentionTile& tile = tiles_[variant];
    Sm90AttentionBatch batch{.work_items = static_cast<int>(launch.grid[0])};
    for (std::size_t axis = 0; axis < batch_axes_.size(); ++axis) {
      if (axis < std::size(batch.extents))
        batch.extents[axis] = divisor_for(routine_.get(frame, batch_axes_[axis].extent));
      for (const int matrix : {kQueries, kKeys, kValues})
        batch.steps[matrix][axis] = routine_.get(frame, batch_axes_[axis].strides.at(matrix)) == 0 ? 0 : 1;
    }
    const std::array maps{map_of(matrices_of(frame, kQueries), tile.tile_m()),
                          map_of(matrices_of(frame, kKeys), tile.tile_n),
                          transposes_values() ? map_of(transposed_values(frame), tile.value_n(routine_.sizes.value))
                                              : map_of(matrices_of(frame, kValues), tile.tile_n)};
    launch.grid[0] = std::min(batch.work_items, routine_.card().multiprocessors);
    routine_.write_arguments(frame, control, launch, maps, problem, batch);
  }

 private:
  struct BatchAxis {
    AttentionRoutine::Wanted extent = 0;
    std::array<AttentionRoutine::Wanted, 3> strides{};
  };

  /// The axes of a tensor map. One that is broadcast has an extent of 1.
  struct Matrices {
    std::byte* address = nullptr;
    std::array<std::int64_t, 2 + kMaxAttentionBatchAxes> extents{};
    /// In elements, from the rows on.
    std::array<std::int64_t, 1 + kMaxAttentionBatchAxes> strides{};
  };

  bool transposes_values() const { return tiles_.front().transposes_values(); }

  Matrices matrices_of(Frame& frame, int matrix) const {
    Matrices matrices{.address = routine_.address_of_operand(frame, matrix),
                      .extents = {matrix == kValues ? routine_.sizes.value : routine_.sizes.head,
                                  matrix == kQueries ? routine_.queries(frame) : routine_.keys(frame), 1, 1, 1}};
    matrices.strides.fill(routine_.row_stride(frame, matrix));
    for (std::size_t axis = 0; axis < batch_axes_.size(); ++axis) {
      const std::int64_t stride = routine_.get(frame, batch_axes_[axis].strides.at(matrix));
      if (stride == 0) continue;
      matrices.extents.at(axis + 2) = routine_.get(frame, batch_axes_[axis].extent);
      matrices.strides.at(axis + 1) = stride;
    }
    return matrices;
  }

  Matrices transposed_values(Frame& frame) const {
    Matrices matrices = matrices_of(frame, kValues);
    matrices.address = routine_.transposed_values(frame);
    matrices.extents[0] = divide_up(routine_.keys(frame), kTransposedKeyGroup) * kTransposedKeyGroup;
    matrices.extents[1] = routine_.sizes.value;
    std::partial_sum(matrices.extents.begin(), matrices.extents.end() - 1, matrices.strides.begin(), std::multiplies());
    return matrices;
  }

  /// A box is one panel.
  TensorMapBytes map_of(const Matrices& matrices, int box_rows) const {
    const int element_bytes = routine_.operand.bytes();
    std::array<cuuint64_t, 5> extents{};
    std::array<cuuint64_t, 4> stride_bytes{};
    std::ranges::copy(matrices.extents, extents.begin());
    std::ranges::transform(matrices.strides, stride_bytes.begin(),
                           [&](std::int64_t stride) { return stride * element_bytes; });
    const std::array<cuuint32_t, 5> box{static_cast<cuuint32_t>(kPanelBytes / element_bytes),
                                        static_cast<cuuint32_t>(box_rows), 1, 1, 1};
    const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
    return encode_tiled({.address = matrices.address,
                         .type = routine_.operand.tensor_map_type,
                         .element_bytes = element_bytes,
                         .extents = extents,
                         .stride_bytes = stride_bytes,
                         .steps = steps,
                         .swizzle_bytes = kPanelBytes},
                        box);
  }

  const AttentionRoutine& routine_;
  std::vector<Sm90AttentionTile> tiles_;
  std::vector<BatchAxis> batch_axes_;
  int transposing_source_ = -1;
};

}  // namespace

bool sm90_attention_fits(const AttentionRoutine& routine, const Kernel& kernel) {
  if (!routine.is_aligned || batch_axes_of(kernel).size() > kMaxAttentionBatchAxes) return false;
  const bool is_small =
      kernel.head.dim(-2).range().high <= 64 && kernel.head->inputs[kKeys].dim(-2).range().high < kManyKeys;
  const bool is_worth_it = routine.operand.dtype == DType::kFloat32 ? routine.may_transpose() : !is_small;
  return is_worth_it && !attention_tiles_for(routine).empty();
}

std::unique_ptr<AttentionKernel> make_sm90_attention(AttentionRoutine& routine, const Kernel& kernel) {
  return std::make_unique<Sm90AttentionKernel>(routine, kernel);
}

}  // namespace steppe::cuda
