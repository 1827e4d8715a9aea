#include "cuda/kernels/attention/routine.h"

#include <fmt/format.h>

#include <algorithm>
#include <ranges>

#include "base/fail.h"

namespace steppe::cuda {
namespace {

/// A split must spare each block this many elements of 16-bit keys and values, which take about twice as long as the
/// launch that combines the splits.
constexpr std::int64_t kLeastSparedElements = std::int64_t{1024} * 128;
/// About how much longer a float32 element takes.
constexpr int kFloat32Cost = 4;

static_assert(kBiasGroup == prim::Attention::kBiasGroup);

}  // namespace

AttentionRoutine::AttentionRoutine(const Plan& plan, const Kernel& kernel, const AttentionScratch& scratch)
    : GeneratedRoutine(plan),
      operand(card_.operand(kernel.head.dtype(), plan.target.precision_of(kernel.head->sources))),
      sizes{.head = static_cast<int>(kernel.head->inputs[prim::Attention::kQueries].dim(-1).offset()),
            .value = static_cast<int>(kernel.head.dim(-1).offset())},
      is_aligned(sizes.head % operand.lanes() == 0 && sizes.value % operand.lanes() == 0),
      attention_(*kernel.head->as<prim::Attention>()),
      scratch_(kernel.scratch),
      may_split_(scratch_ >= 0 && scratch.may_split()),
      main_phase_(scratch_ >= 0 && scratch.may_transpose() ? 1 : 0),
      most_partial_rows_(want(scratch.most_rows)),
      statistics_offset_(want(scratch.statistics_offset)),
      transposed_offset_(want(scratch.transposed_offset)) {
  using enum prim::Attention::Operand;
  const Values& inputs = kernel.head->inputs;
  kind = "attention";
  triggers_early = false;
  const Stack result = Stack::of(kernel.head.shape(), 1);
  batch_ = want(product(result.batch));
  queries_ = want(kernel.head.dim(-2));
  keys_ = want(inputs[kScores].dim(-1));

  support_ = print_offsets(plan, kernel, result);
  support_ += print_score(plan, kernel);
  has_blocks = inputs.size() > kBlocks + (attention_.has_bias ? 1U : 0U);
  if (attention_.has_bias) {
    const Value bias = inputs.back();
    bias_bytes = static_cast<int>(size_of(bias.dtype()));
    support_ += print_input("BiasVectors", plan, kernel, signature, bias, Stack::of(bias.shape(), 1), kBiasLanes);
    support_ += print_input("BiasElements", plan, kernel, signature, bias, Stack::of(bias.shape(), 1), 1);
  }
  if (has_blocks)
    support_ +=
        print_input("BlocksStage", plan, kernel, signature, inputs[kBlocks], Stack::of(inputs[kBlocks].shape(), 1), 1);
  support_ += print_epilogue(plan, kernel, signature, result, 2);
  const auto is_whole = [&](const Expr& elements) { return elements.known_factor() % operand.lanes() == 0; };
  for (std::size_t i = 0; i < operands_.size(); ++i) {
    const Placement& placement = kernel.operands[i].value();
    operands_.at(i) = want_operand(plan, placement);
    row_strides_.at(i) = want(placement.strides.rbegin()[1]);
    is_aligned = is_aligned && is_whole(placement.offset) &&
                 std::all_of(placement.strides.begin(), placement.strides.end() - 1, is_whole);
  }
  support_ += fmt::format(
      R"(
struct Traits {{
  using Arguments = steppe::Arguments;
  using Offsets = OffsetsStage;
  using Score = ScoreStage;
  using Blocks = {};
  using BiasVectors = {};
  using BiasElements = {};
  using Epilogue = steppe::Epilogue;
  static constexpr OperandType kType = {};
  static constexpr int kHeadSize = {}, kValueSize = {}, kBlockSize = {}, kIsVisible = {}, kIsMasked = {};
  static constexpr bool kIsAligned = {}, kHasBias = {}, kHasScoreFunction = {}, kZeroesNans = {}, kMaySplit = {};
}};
)",
      has_blocks ? "BlocksStage" : "void", attention_.has_bias ? "steppe::BiasVectors" : "ScoreStage",
      attention_.has_bias ? "steppe::BiasElements" : "void", operand.device_name, sizes.head, sizes.value,
      has_blocks ? prim::Attention::kBlockSize : 0, prim::Attention::kIsVisible, prim::Attention::kIsMasked, is_aligned,
      attention_.has_bias, !inputs[kScores]->is<prim::Scores>(), attention_.zeroes_nans, may_split_);
}

int AttentionRoutine::add_variant(std::string_view header, std::string_view members, std::string_view bounds,
                                  std::string_view body) {
  add_source({.header = header, .members = members, .support = support_, .bounds = bounds, .body = body});
  return static_cast<int>(sources.size()) - 1;
}

void AttentionRoutine::add_combining_kernel() {
  if (!may_split_) return;
  combining_source_ = add_variant("attention_combine.cuh", "AttentionProblem problem;",
                                  fmt::to_string(kCombiningThreads), "  combine_splits<Traits>(args);\n");
}

int AttentionRoutine::blocks_that_fit(int shared_bytes) const {
  return std::max(card_.chip->shared_bytes_per_sm() / (shared_bytes + kSharedReservedPerBlock), 1);
}

bool AttentionRoutine::prepare(Frame& frame, const Control& control, Launch& launch) const {
  const bool combines = control.phase > main_phase_;
  if (get(frame, batch_) == 0 || queries(frame) == 0 || (combines && keys(frame) < kLeastKeysToSplit)) return false;
  const auto [kernel, chosen] = choose(frame);
  if (control.phase < main_phase_) return kernel->prepare_operands(frame, control, launch);
  const AttentionVariant& variant = kernel->variants[chosen];
  const AttentionProblem problem = problem_in(frame, *kernel, variant);
  if (combines) {
    if (problem.splits == 1) return false;
    const std::int64_t pairs = get(frame, batch_) * problem.queries * partial_pitch(sizes.value) / 2;
    launch.variant = combining_source_;
    launch.grid = {static_cast<unsigned>(divide_up(pairs, kCombiningThreads)), 1, 1};
    launch.block = {kCombiningThreads, 1, 1};
    write_arguments(frame, control, launch, problem);
    return true;
  }
  launch.variant = variant.source;
  launch.grid = {static_cast<unsigned>(work_items(frame, variant.tile_m)), static_cast<unsigned>(problem.splits), 1};
  launch.block = {static_cast<unsigned>(variant.threads), 1, 1};
  launch.shared_bytes = variant.shared_bytes;
  if (launch.wants_note) launch.note = fmt::format("tile M {}, {} splits", variant.tile_m, problem.splits);
  kernel->complete(frame, control, chosen, problem, launch);
  return true;
}

AttentionRoutine::Choice AttentionRoutine::choose(Frame& frame) const {
  if (const std::int64_t forced = forced_tile(); forced >= 0) {
    std::vector<Choice> choices;
    for (const auto& kernel : kernels_) {
      for (int i = 0; kernel->can_run(frame) && i < kernel->variants.size(); ++i) choices.push_back({kernel.get(), i});
    }
    return choices[forced % choices.size()];
  }
  for (const auto& kernel : std::views::reverse(kernels_)) {
    const std::optional<int> variant = kernel->can_run(frame) ? kernel->choose_variant(frame) : std::nullopt;
    if (variant) return {kernel.get(), *variant};
  }
  fail(ErrorKind::kInternal, "internal error: no attention kernel takes these shapes. Please report this.");
}

std::int64_t AttentionRoutine::work_items(Frame& frame, int tile_m) const {
  return get(frame, batch_) * divide_up(queries(frame), tile_m) * value_slices(sizes.value);
}

std::int64_t AttentionRoutine::most_splits(Frame& frame) const {
  if (!may_split_) return 1;
  return std::clamp<std::int64_t>(get(frame, most_partial_rows_) / (batch(frame) * queries(frame)), 1, kMostSplits);
}

std::int64_t AttentionRoutine::split_keys(Frame& frame, const AttentionVariant& variant) const {
  const std::int64_t all = std::max<std::int64_t>(keys(frame), 1);
  if (!may_split_ || all < kLeastKeysToSplit) return all;
  const std::int64_t items = work_items(frame, variant.tile_m);
  const std::int64_t splits =
      std::min(std::int64_t{card_.multiprocessors} * variant.split_blocks_per_sm / items, most_splits(frame));
  if (splits < 2 || 2 * items > card_.multiprocessors) return all;
  const std::int64_t own = divide_up(all, splits * kSplitKeysMultiple) * kSplitKeysMultiple;
  const int cost = operand.dtype == DType::kFloat32 ? kFloat32Cost : 1;
  return (all - own) * (sizes.head + sizes.value) * cost >= kLeastSparedElements ? own : all;
}

AttentionOperands AttentionRoutine::operands(Frame& frame) const {
  AttentionOperands result;
  for (int matrix = 0; matrix < operands_.size(); ++matrix) {
    result.bases[matrix] = address_of_operand(frame, matrix);
    result.row_strides[matrix] = row_stride(frame, matrix);
  }
  return result;
}

AttentionProblem AttentionRoutine::problem_in(Frame& frame, const AttentionKernel& kernel,
                                              const AttentionVariant& variant) const {
  const std::int64_t batch = get(frame, batch_);
  if (work_items(frame, variant.tile_m) > std::numeric_limits<int>::max()) {
    fail(ErrorKind::kInvalidArgument, "{} heads of {} queries are more than a GPU can launch at once", batch,
         queries(frame));
  }
  const std::optional<std::int64_t> own_split = kernel.split_keys(frame);
  AttentionProblem problem{.queries = static_cast<int>(queries(frame)),
                           .keys = static_cast<int>(keys(frame)),
                           .scale = attention_.scale,
                           .query_tiles = divisor_for(divide_up(queries(frame), variant.tile_m)),
                           .batch = divisor_for(batch),
                           .is_query_major = attention_.masks_by_query ? 1 : 0,
                           .split_keys = static_cast<int>(own_split ? *own_split : split_keys(frame, variant))};
  if (problem.split_keys < problem.keys) {
    problem.splits = static_cast<int>(divide_up(problem.keys, problem.split_keys));
    problem.partial_results = reinterpret_cast<float*>(scratch(frame));
    problem.partial_statistics = reinterpret_cast<float*>(scratch(frame) + get(frame, statistics_offset_));
  }
  return problem;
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
  for (const Instruction& instruction : program) column_bytes += instruction.code == Instruction::Code::kLoad ? 8 : 0;
  return print_stage("ScoreStage", plan, kernel, signature, program);
}

}  // namespace steppe::cuda
