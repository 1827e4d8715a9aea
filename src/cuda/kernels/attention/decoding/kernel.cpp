// Attention of a few queries, by mma.sync: decoding_attention.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "base/switches.h"
#include "cuda/kernels/attention/decoding/decoding_layout.cuh"
#include "cuda/kernels/attention/routine.h"

namespace steppe::cuda {
namespace {

/// A tile's keys and values, the queries and the results all stay in registers.
constexpr int kMostHeadSize = 128;
/// Each further tile of rows reads the keys again.
constexpr int kMostQueries = 8;
constexpr int kMostRows = 4 * kDecodingRows;
/// A cluster saves the launch that combines splits, which takes as long as a warp does over so many more tiles.
constexpr int kMostTilesOfClusteredWarp = 3;

/// The heads on the batch's last axis, if they all have the same keys and values.
std::int64_t group_of(const Kernel& kernel) {
  using enum prim::Attention::Operand;
  const int axis = kernel.head.rank() - 3;
  const auto is_shared = [&](int matrix) { return kernel.operands[matrix].value().strides[axis] == 0; };
  return axis >= 0 && is_shared(kKeys) && is_shared(kValues) ? kernel.head.dim(axis).constant().value_or(1) : 1;
}

class DecodingKernel final : public AttentionKernel {
 public:
  DecodingKernel(AttentionRoutine& routine, const Plan& plan, const Kernel& kernel)
      : routine_(routine),
        layout_{routine.operand.bytes(), routine.sizes.head, routine.sizes.value},
        group_(std::max<std::int64_t>(group_of(kernel), 1)) {
    const int source =
        routine.add_variant("decoding_attention.cuh",
                            "AttentionProblem problem;\n  AttentionOperands operands;\n  DecodingProblem decoding;",
                            fmt::format("{}, 1", layout_.most_warps() * kWarpSize),
                            fmt::format("  DecodingAttention<Traits, {}>(args).run();\n", plan.count_buffer < 0));
    variants.push_back({.source = source, .tile_m = kDecodingRows});
  }

  bool can_run(Frame& frame) const override {
    const std::int64_t queries = routine_.queries(frame);
    return routine_.keys(frame) > 0 && queries <= kMostQueries && (queries == 1 || queries * group_ <= kMostRows);
  }

  std::optional<int> choose_variant(Frame& /*frame*/) const override { return 0; }
  std::optional<std::int64_t> split_keys(Frame& frame) const override { return schedule_in(frame).split_keys; }

  void complete(Frame& frame, const Control& control, int /*variant*/, const AttentionProblem& problem,
                Launch& launch) const override {
    const Schedule schedule = schedule_in(frame);
    launch.grid[0] = static_cast<unsigned>(schedule.items * schedule.cluster);
    launch.block[0] = schedule.warps * kWarpSize;
    launch.cluster = schedule.cluster;
    launch.shared_bytes = layout_.shared_bytes(schedule.warps, schedule.cluster);
    if (launch.wants_note)
      launch.note =
          fmt::format("decoding, {} warps, cluster {}, {} splits", schedule.warps, schedule.cluster, problem.splits);
    routine_.write_arguments(frame, control, launch, problem, routine_.operands(frame),
                             DecodingProblem{.group = divisor_for(group_),
                                             .row_tiles = divisor_for(schedule.row_tiles),
                                             .cluster = divisor_for(schedule.cluster)});
  }

 private:
  struct Schedule {
    std::int64_t row_tiles = 0;
    std::int64_t items = 0;
    std::int64_t split_keys = 0;
    int cluster = 1;
    int warps = 1;
  };

  /// One tile of keys for each warp, as far as the card has room.
  Schedule schedule_in(Frame& frame) const {
    const Card& card = routine_.card();
    const std::int64_t keys = routine_.keys(frame);
    Schedule s{.row_tiles = divide_up(routine_.queries(frame) * group_, kDecodingRows), .split_keys = keys};
    s.items = routine_.batch(frame) / group_ * s.row_tiles;
    const std::int64_t tiles = divide_up(keys, layout_.tile_keys());
    const std::int64_t room = std::max<std::int64_t>(card.multiprocessors / s.items, 1);
    if (card.uses_sm90_kernels && tiles > layout_.most_warps()) {
      const auto wanted = std::bit_ceil(static_cast<std::uint64_t>(divide_up(tiles, layout_.most_warps() / 2)));
      s.cluster = static_cast<int>(
          std::min(wanted, std::bit_floor<std::uint64_t>(std::min<std::int64_t>(room, card.max_cluster_blocks))));
    }
    const std::int64_t splits =
        std::min({room, routine_.most_splits(frame), divide_up(tiles, layout_.most_warps() / 2)});
    if (tiles > s.cluster * layout_.most_warps() * kMostTilesOfClusteredWarp && splits > s.cluster) {
      s.cluster = 1;
      s.split_keys = divide_up(keys, splits * kSplitKeysMultiple) * kSplitKeysMultiple;
    }
    const std::int64_t own = divide_up(divide_up(s.split_keys, layout_.tile_keys()), s.cluster);
    s.warps = static_cast<int>(divide_up(own, divide_up(own, layout_.most_warps())));
    return s;
  }

  const AttentionRoutine& routine_;
  DecodingLayout layout_;
  std::int64_t group_;
};

}  // namespace

bool decoding_attention_fits(const AttentionRoutine& routine, const Kernel& kernel) {
  const Dim& queries = kernel.head.dim(-2);
  // Where the queries are the keys' own tokens, there is no cache.
  return routine.operand.uses_tensor_cores() && routine.is_aligned &&
         std::max(routine.sizes.head, routine.sizes.value) <= kMostHeadSize && queries.range().low <= kMostQueries &&
         queries != kernel.head->inputs[prim::Attention::kValues].dim(-2) && !switches::kNoDecodingKernels.is_on();
}

std::unique_ptr<AttentionKernel> make_decoding_attention(AttentionRoutine& routine, const Plan& plan,
                                                         const Kernel& kernel) {
  return std::make_unique<DecodingKernel>(routine, plan, kernel);
}

}  // namespace steppe::cuda
