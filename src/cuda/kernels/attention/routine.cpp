#include "cuda/kernels/attention/routine.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"

namespace steppe::cuda {

AttentionRoutine::AttentionRoutine(const Plan& plan, const Kernel& kernel)
    : GeneratedRoutine(plan),
      operand_(card_.operand(kernel.head.dtype(), plan.target.precision_of(kernel.head->sources))),
      head_size_(static_cast<int>(kernel.head->inputs[prim::Attention::kQueries].dim(-1).offset())),
      value_size_(static_cast<int>(kernel.head.dim(-1).offset())),
      is_aligned_(head_size_ % operand_.lanes() == 0 && value_size_ % operand_.lanes() == 0),
      attention_(*kernel.head->as<prim::Attention>()) {
  using enum prim::Attention::Operand;
  const Values& inputs = kernel.head->inputs;
  kind = "attention";
  const Stack result = Stack::of(kernel.head.shape(), 1);
  batch_ = want(product(result.batch));
  queries_ = want(kernel.head.dim(-2));
  keys_ = want(inputs[kScores].dim(-1));

  support_ = print_offsets(plan, kernel, result);
  support_ += print_score(plan, kernel);
  const bool has_blocks = inputs.size() > kBlocks;
  if (has_blocks)
    support_ +=
        print_input("BlocksStage", plan, kernel, signature, inputs[kBlocks], Stack::of(inputs[kBlocks].shape(), 1), 1);
  support_ += print_epilogue(plan, kernel, signature, result, 2);
  const auto is_whole = [&](const Expr& elements) { return elements.known_factor() % operand_.lanes() == 0; };
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Placement& placement = kernel.operands[i].value();
    operands_.at(i) = want_operand(plan, placement);
    row_strides_.at(i) = want(placement.strides.rbegin()[1]);
    is_aligned_ = is_aligned_ && is_whole(placement.offset) &&
                  std::all_of(placement.strides.begin(), placement.strides.end() - 1, is_whole);
  }
  support_ +=
      fmt::format(R"(
struct Traits {{
  using Arguments = steppe::Arguments;
  using Offsets = OffsetsStage;
  using Score = ScoreStage;
  using Blocks = {};
  using Epilogue = steppe::Epilogue;
  static constexpr OperandType kType = {};
  static constexpr int kHeadSize = {}, kValueSize = {}, kBlockSize = {}, kIsVisible = {}, kIsMasked = {};
  static constexpr bool kIsAligned = {}, kHasScoreFunction = {}, kZeroesNans = {};
}};
)",
                  has_blocks ? "BlocksStage" : "void", operand_.device_name, head_size_, value_size_,
                  has_blocks ? prim::Attention::kBlockSize : 0, prim::Attention::kIsVisible, prim::Attention::kIsMasked,
                  is_aligned_, !inputs[kScores]->is<prim::Scores>(), attention_.zeroes_nans);
}

AttentionProblem AttentionRoutine::problem_in(Frame& frame, int tile_m) const {
  const std::int64_t queries = get(frame, queries_);
  const std::int64_t batch = get(frame, batch_);
  const std::int64_t query_tiles = divide_up(queries, tile_m);
  if (batch * query_tiles * value_slices(value_size_) > std::numeric_limits<int>::max())
    fail(ErrorKind::kInvalidArgument, "{} heads of {} queries are more than a GPU can launch at once", batch, queries);
  return {.queries = static_cast<int>(queries),
          .keys = static_cast<int>(get(frame, keys_)),
          .scale = attention_.scale,
          .query_tiles = divisor_for(query_tiles),
          .batch = divisor_for(batch),
          .is_query_major = attention_.masks_by_query ? 1 : 0};
}

std::int64_t AttentionRoutine::work_items(const AttentionProblem& problem) const {
  return std::int64_t{problem.batch.value} * problem.query_tiles.value * value_slices(value_size_);
}

std::string AttentionRoutine::print_offsets(const Plan& plan, const Kernel& kernel, const Stack& stack) {
  ProgramWriter writer(plan, signature);
  const Index first = stack.index(writer.coordinate(kBatchArgument, product(stack.batch)), 0, 0);
  for (int i = 0; i < operands_.size(); ++i) {
    const Placement& placement = kernel.operands[i].value();
    writer.result(i, writer.index(offset_of(placement, first) - placement.offset));
  }
  return print_stage("OffsetsStage", plan, kernel, signature, writer.finish());
}

std::string AttentionRoutine::print_score(const Plan& plan, const Kernel& kernel) {
  const Value scores = kernel.head->inputs[prim::Attention::kScores];
  ProgramWriter writer(plan, signature);
  const Points points = vector_points(writer, Stack::of(scores.shape(), 1), 1);
  FusedCode code(plan, kernel, writer);
  for (const Value member : kernel.members) {
    if (member->is<prim::Scores>()) code.bind(member, points, value_arguments(writer, 1));
  }
  writer.result(0, code.evaluate(scores, points)[0]);
  const Program program = writer.finish();
  for (const Instruction& instruction : program) column_bytes_ += instruction.code == Instruction::Code::kLoad ? 8 : 0;
  return print_stage("ScoreStage", plan, kernel, signature, program);
}

}  // namespace steppe::cuda
