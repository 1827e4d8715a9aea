// Attention by mma.sync, on any chip.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cuda/codegen/stage.h"
#include "cuda/kernels/attention/sm80/attention_problem.cuh"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

/// A thread keeps its part of a row of the result in registers.
constexpr std::int64_t kMaxHeadSize = 128;
/// Leaves room for three blocks on a multiprocessor of a large chip.
constexpr int kSharedBudget = 72 * 1024;

struct AttentionTile {
  int tile_n = 64;  ///< Keys.
  /// For each warp. Two halve the reads of shared memory.
  int mmas_m = 1;
  /// The occupancy that the registers must allow.
  int blocks_per_sm = 1;

  int tile_m() const { return kAttentionWarps * 16 * mmas_m; }  ///< Queries.
};

class AttentionRoutine final : public GeneratedRoutine {
 public:
  AttentionRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan) {
    using enum prim::Attention::Operand;
    const Value attention = kernel.head;
    const OperandTraits& operand = card_.operand(attention.dtype(), plan.target.precision_of(attention->sources));
    const AttentionStage stage{.element_bytes = operand.bytes(),
                               .head_size = static_cast<int>(attention->inputs[kQueries].dim(-1).offset()),
                               .value_size = static_cast<int>(attention.dim(-1).offset())};
    kind = "attention";
    detail = fmt::format("{} mma.sync", operand.name);
    const Stack result = Stack::of(attention.shape(), 1);
    batch_ = want(product(result.batch));
    queries_ = want(attention.dim(-2));
    keys_ = want(attention->inputs[kScores].dim(-1));

    std::string support = print_offsets(plan, kernel, result);
    support += print_score(plan, kernel);
    support += print_epilogue(plan, kernel, signature, result, 2);
    const auto is_aligned = [&](const Expr& elements) { return elements.known_factor() % operand.lanes() == 0; };
    bool aligned = is_aligned(stage.head_size) && is_aligned(stage.value_size);
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const Placement& placement = kernel.operands[i].value();
      operands_.at(i) = want_operand(plan, placement);
      row_strides_.at(i) = want(placement.strides.rbegin()[1]);
      aligned = aligned && is_aligned(placement.offset) &&
                std::all_of(placement.strides.begin(), placement.strides.end() - 1, is_aligned);
    }

    bytes_per_key_ = kAttentionStages * (stage.key_pitch() + stage.value_pitch() + column_bytes_);
    tiles_ = {{.tile_n = 64 * bytes_per_key_ <= std::min(kSharedBudget, card_.shared_bytes_per_block) ? 64 : 32}};
    if (aligned && stage.head_size <= 64 && stage.value_size <= 64) {
      // The second tile is for many queries. Narrow operands leave the registers for more blocks.
      tiles_.push_back(stage.element_bytes <= 2 ? AttentionTile{.tile_n = 32, .mmas_m = 1, .blocks_per_sm = 5}
                                                : AttentionTile{.tile_n = 32, .mmas_m = 2, .blocks_per_sm = 2});
    }
    const bool zeroes_nans = attention->inputs.size() > kNanWeight;
    for (const AttentionTile& tile : tiles_) {
      add_source(
          {"attention.cuh", "AttentionProblem problem;", support,
           fmt::format("{}, {}", kAttentionThreads, tile.blocks_per_sm),
           fmt::format("  Attention<{}, {}, {}, {}, {}, {}, {}, Arguments, Offsets, Score, Epilogue>(args).run();\n",
                       operand.device_name, stage.head_size, stage.value_size, tile.tile_n, tile.mmas_m, aligned,
                       zeroes_nans)});
    }
  }

  bool prepare(Frame& frame, const Control& control, Launch& launch) const override {
    AttentionProblem problem;
    const std::int64_t batch = get(frame, batch_);
    problem.queries = static_cast<int>(get(frame, queries_));
    problem.keys = static_cast<int>(get(frame, keys_));
    if (batch == 0 || problem.queries == 0) return false;
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      problem.bases[i] = address_of(frame, operands_.at(i));
      problem.row_strides[i] = get(frame, row_strides_.at(i));
    }
    const int tile_m = tiles_.front().tile_m();
    const bool is_large = problem.queries > tile_m &&
                          batch * divide_up(problem.queries, std::int64_t{2} * tile_m) >= card_.multiprocessors;
    launch.variant = static_cast<int>((is_forced_ ? forced_tile() : is_large) % sources.size());
    const AttentionTile& tile = tiles_[launch.variant];
    problem.query_tiles = divisor_for(divide_up(problem.queries, tile.tile_m()));
    launch.grid = {static_cast<unsigned>(batch * problem.query_tiles.value), 1, 1};
    launch.block = {kAttentionThreads, 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = tile.tile_n * bytes_per_key_;
    write_arguments(frame, control, launch, problem);
    return true;
  }

 private:
  std::string print_offsets(const Plan& plan, const Kernel& kernel, const Stack& stack) {
    ProgramWriter writer(plan, signature);
    const Index first = stack.index(writer.coordinate(kBatchArgument, product(stack.batch)), 0, 0);
    for (int i = 0; i < operands_.size(); ++i) {
      const Placement& placement = kernel.operands[i].value();
      writer.result(i, writer.index(offset_of(placement, first) - placement.offset));
    }
    return print_stage("Offsets", plan, kernel, signature, writer.finish());
  }

  std::string print_score(const Plan& plan, const Kernel& kernel) {
    const Value scores = kernel.head->inputs[prim::Attention::kScores];
    ProgramWriter writer(plan, signature);
    const Points points = vector_points(writer, Stack::of(scores.shape(), 1), 1);
    FusedCode code(plan, kernel, writer);
    for (const Value member : kernel.members) {
      if (member->is<prim::Scores>()) code.bind(member, points, value_arguments(writer, 1));
    }
    writer.result(0, code.evaluate(scores, points)[0]);
    const Program program = writer.finish();
    for (const Instruction& instruction : program)
      column_bytes_ += instruction.code == Instruction::Code::kLoad ? 8 : 0;
    return print_stage("Score", plan, kernel, signature, program);
  }

  std::array<Operand, 3> operands_{};
  std::array<Wanted, 3> row_strides_{};
  Wanted batch_ = 0;
  Wanted queries_ = 0;
  Wanted keys_ = 0;
  std::vector<AttentionTile> tiles_;
  std::int64_t bytes_per_key_ = 0;
  /// At least the size of `Score::Columns`.
  std::int64_t column_bytes_ = 1;
};

class Sm80AttentionFamily final : public FamilyOf<AttentionRoutine, AttentionFamily> {
  bool accepts(const OperandTraits& operand, const Dim& head_size) const override {
    return operand.uses_tensor_cores() && head_size.is_constant() && head_size.offset() <= kMaxHeadSize;
  }

  OperandLayout layout_of(int input) const override {
    using enum prim::Attention::Operand;
    return {.is_direct = input == kQueries || input == kKeys || input == kValues};
  }
};

}  // namespace

const AttentionFamily& sm80_attention_family() {
  static const Sm80AttentionFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
