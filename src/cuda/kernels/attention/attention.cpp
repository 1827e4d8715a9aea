// Attention by kernels/attention.cuh.
#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "cuda/codegen/generated_routine.h"
#include "cuda/codegen/printer.h"
#include "cuda/codegen/stage.h"
#include "plan/operands.h"

namespace steppe::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kQueriesPerFragment = 64;
/// Leaves room for three blocks on a multiprocessor of a large chip.
constexpr int kSharedBudget = 72 * 1024;

struct Tile {
  int keys = 64;
  /// Two fragments of queries halve the reads of shared memory.
  int fragments = 1;
  /// The blocks that a multiprocessor's registers must hold.
  int sharers = 1;
};

class AttentionRoutine final : public GeneratedRoutine {
 public:
  AttentionRoutine(const Plan& plan, const Kernel& kernel) : GeneratedRoutine(plan) {
    const Value attention = kernel.head;
    const Value scores = attention->inputs[3];
    const DType dtype = operand_type(attention, target_);
    const auto bytes = static_cast<std::int64_t>(size_of(dtype));
    const std::int64_t depth = attention->inputs[0].dim(-1).offset();
    const std::int64_t width = attention.dim(-1).offset();
    kind = "attention";
    detail = bytes == 2 ? "float16 mma.sync" : "tf32 mma.sync";
    const Stack result = Stack::of(attention.shape(), 1);
    batch_ = want(product(result.batch));
    queries_ = want(attention.dim(-2));
    keys_ = want(scores.dim(-1));

    std::string support = print_offsets(plan, kernel, result);
    support += print_score(plan, kernel);
    support += print_epilogue(plan, kernel, signature, result, 2);
    const auto is_aligned = [&](const Expr& elements) {
      return elements.known_factor() * bytes % kBufferAlignment == 0;
    };
    bool aligned = is_aligned(depth) && is_aligned(width);
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      const Placement& placement = kernel.operands[i].value();
      operands_.at(i) = want_operand(plan, placement);
      row_strides_.at(i) = want(placement.strides.rbegin()[1]);
      aligned = aligned && is_aligned(placement.offset) &&
                std::all_of(placement.strides.begin(), placement.strides.end() - 1, is_aligned);
    }

    bytes_per_key_ = 2 * (divide_up(depth * bytes, 32) * 32 + divide_up(width, 16) * 16 * bytes + 32 + column_bytes_);
    tiles_ = {{64 * bytes_per_key_ <= std::min(kSharedBudget, target_.shared_bytes_per_block) ? 64 : 32, 1, 1}};
    if (aligned && depth <= 64 && width <= 64) tiles_.push_back(bytes == 2 ? Tile{32, 1, 5} : Tile{32, 2, 2});
    const bool zeroes_nans = attention->inputs.size() > 4;
    for (const Tile& tile : tiles_) {
      add_source(
          {"attention.cuh", "AttentionProblem problem;", support, fmt::format("{}, {}", kThreads, tile.sharers),
           fmt::format("  Attention<{}, {}, {}, {}, {}, {}, {}, Arguments, Offsets, Score, Epilogue>(args).run();\n",
                       device_type(dtype), depth, width, tile.keys, tile.fragments, aligned, zeroes_nans)});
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
    const bool is_large = problem.queries > kQueriesPerFragment &&
                          batch * divide_up(problem.queries, 2 * kQueriesPerFragment) >= target_.multiprocessors;
    launch.variant = static_cast<int>((is_forced_ ? forced_tile() : is_large) % sources.size());
    const Tile& tile = tiles_[launch.variant];
    problem.query_tiles = divisor_for(divide_up(problem.queries, kQueriesPerFragment * tile.fragments));
    launch.grid = {static_cast<unsigned>(batch * problem.query_tiles.value), 1, 1};
    launch.block = {kThreads, 1, 1};
    launch.cluster = 1;
    launch.shared_bytes = tile.keys * bytes_per_key_;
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
    const Value scores = kernel.head->inputs[3];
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
  std::vector<Tile> tiles_;
  std::int64_t bytes_per_key_ = 0;
  /// At least the size of `Score::Columns`.
  std::int64_t column_bytes_ = 1;
};

}  // namespace

std::unique_ptr<GeneratedRoutine> make_attention_routine(const Plan& plan, const Kernel& kernel) {
  return std::make_unique<AttentionRoutine>(plan, kernel);
}

}  // namespace steppe::cuda
