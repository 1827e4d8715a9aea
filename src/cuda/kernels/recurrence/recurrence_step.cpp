// The steps of wide LSTM and GRU layers, by recurrence_step.cuh.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/recurrence/recurrence_step_layout.cuh"

namespace steppe::cuda {
namespace {

class RecurrenceStepRoutine final : public SpecialRoutine {
 public:
  RecurrenceStepRoutine(const Plan& plan, const Kernel& kernel)
      : SpecialRoutine(plan, kernel, {kernel.head->inputs[kProjected].dim(0), kernel.head.dim(-2)}, Layout::kThreads,
                       shared_bytes(card_of(plan.target), kernel.head->inputs[kWeight])),
        weight_(want_operand(plan, kernel.operands[kWeight].value())),
        states_(want_operand(plan, kernel.operands[kInitial].value())),
        step_(want(kernel.head->as<prim::RecurrenceStep>()->step)) {
    const Values& inputs = kernel.head->inputs;
    const prim::Recurrence& layer = kernel.head->as<prim::RecurrenceStep>()->layer;
    const bool is_exact = plan.target.precision_of(kernel.sources) == Precision::kFp32;
    const OperandTraits& operand = card_.operand(DType::kFloat32, is_exact ? Precision::kFp32 : Precision::kTf32);
    kind = "recurrence_step";
    detail = fmt::format("{} in {}", layer.is_lstm ? "LSTM" : "GRU", operand.name);
    blocks_per_sm_ = 2;
    column_blocks_ = (inputs[kWeight].dim(0) * inputs[kWeight].dim(1)).offset();
    add_input("Projected", kProjected, Stack::of(inputs[kProjected].shape(), 1));
    add_input("Bias", kBias, Stack::of(inputs[kBias].shape(), 1), 4);
    add_rows("Lengths", kLengths);
    add_result(Stack::of(kernel.head.shape(), 1), 1);

    const Range batch = kernel.head.dim(-2).range();
    const int most_tiles = operand.uses_tensor_cores() ? 4 : 1;
    for (int tiles = 1; tiles <= most_tiles; tiles *= 2) {
      if (tiles < most_tiles && tiles * Layout::kTileRows < batch.low) continue;
      tiles_.push_back(tiles);
      add_kernel(
          "recurrence_step.cuh",
          fmt::format("RecurrenceStep<RecurrenceStepConfig<{}, {}, {}, {}, {}, {}, {}, {}, {}>, Arguments, Extents, "
                      "Projected, Bias, Lengths, Epilogue>(args).run()",
                      layer.is_lstm, layer.is_reversed, inputs[kWeight].dim(0), inputs[kBias].dim(1).offset() / 4,
                      rounds_of(inputs[kWeight]), kept_rounds(card_, inputs[kWeight]), tiles, operand.device_name,
                      plan.buffers[weight_.buffer].home == Buffer::Home::kWeights),
          " RecurrenceStepProblem step;");
      if (tiles * Layout::kTileRows >= batch.high) break;
    }
  }

 private:
  using enum prim::Recurrence::Operand;
  using Layout = RecurrenceStepLayout;
  static_assert(Layout::kUnits == prim::RecurrenceStep::kUnits && Layout::kChunk == prim::RecurrenceStep::kChunk &&
                Layout::kWarps * Layout::kChunk == prim::RecurrenceStep::kWidthMultiple);

  static Layout layout_of(Value weight) { return {static_cast<int>(weight.dim(3).offset())}; }
  static int rounds_of(Value weight) { return static_cast<int>(weight.dim(2).offset()) / Layout::kWarps; }

  /// A block of the next step must fit beside one of this step. Where it cannot start early, it gains nothing by
  /// copies.
  static int kept_rounds(const Card& card, Value weight) {
    if (!card.chip->features.programmatic_dependent_launch) return 0;
    const int room = (card.shared_bytes_per_block - kSharedReservedPerBlock) / 2 - layout_of(weight).sum_bytes;
    return std::min(rounds_of(weight), room / layout_of(weight).round_bytes);
  }

  static unsigned shared_bytes(const Card& card, Value weight) {
    return layout_of(weight).sum_bytes + kept_rounds(card, weight) * layout_of(weight).round_bytes;
  }

  int variant_for(const std::vector<std::int64_t>& bounds) const override {
    const auto holds_batch = [&](std::int64_t tiles) { return tiles * Layout::kTileRows >= bounds[1]; };
    return static_cast<int>(std::find_if(tiles_.begin(), tiles_.end() - 1, holds_batch) - tiles_.begin());
  }

  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return column_blocks_ * divide_up(bounds[1], tiles_[variant_for(bounds)] * Layout::kTileRows);
  }

  void finish_launch(Frame& frame, const Control& control, const std::vector<std::int64_t>& /*bounds*/,
                     const SpecialProblem& problem, Launch& launch) const override {
    const auto floats_of = [&](const GeneratedRoutine::Operand& operand) {
      return reinterpret_cast<const float*>(address_of(frame, operand));
    };
    write_arguments(frame, control, launch, problem,
                    RecurrenceStepProblem{floats_of(weight_), floats_of(states_), get(frame, step_)});
  }

  GeneratedRoutine::Operand weight_;
  GeneratedRoutine::Operand states_;
  Wanted step_;
  std::int64_t column_blocks_ = 0;
  /// Of each variant.
  std::vector<std::int64_t> tiles_;
};

class RecurrenceStepFamily final : public FamilyOf<RecurrenceStepRoutine> {
  OperandLayout layout_of(int input) const override {
    const bool is_direct = input == prim::Recurrence::kWeight || input == prim::Recurrence::kInitial;
    return {.is_direct = is_direct, .is_dense = is_direct};
  }
};

}  // namespace

const KernelFamily& recurrence_step_family() {
  static const RecurrenceStepFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
