// LSTM and GRU layers, by recurrence.cuh.
#include "cuda/codegen/special_routine.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/recurrence/recurrence_layout.cuh"

namespace steppe::cuda {
namespace {

/// A recurrence is spread over more blocks until each has at most this much of the weight, or a cluster is full.
constexpr std::int64_t kRecurrenceShareBytes = 64 * 1024;

class RecurrenceRoutine final : public SpecialRoutine {
 public:
  RecurrenceRoutine(const Plan& plan, const Kernel& kernel, const RecurrenceLayout& layout, int kept_lines)
      : SpecialRoutine(plan, kernel, {kernel.head->inputs[prim::Recurrence::kProjected].dim(0), kernel.head.dim(1)},
                       RecurrenceLayout::kThreads, kVectorBytes * (layout.fixed_vectors + kept_lines * layout.units)),
        directions_(kernel.head->inputs[prim::Recurrence::kWeight].dim(0).offset()) {
    using enum prim::Recurrence::Operand;
    const prim::Recurrence& layer = *kernel.head->as<prim::Recurrence>();
    const auto matrices_of = [&](int input) { return Stack::of(kernel.head->inputs[input].shape(), 1); };
    kind = "recurrence";
    detail = layer.is_lstm ? "LSTM" : "GRU";
    cluster_ = layout.blocks;
    add_input("Projected", kProjected, matrices_of(kProjected));
    add_input("Weight", kWeight, matrices_of(kWeight), 4);
    add_input("Bias", kBias, matrices_of(kBias), 4);
    add_input("Initial", kInitial, matrices_of(kInitial));
    add_rows("Lengths", kLengths);
    add_result();
    add_kernel("recurrence.cuh",
               fmt::format("Recurrence<{}, {}, {}, {}, {}, {}, Arguments, Extents, Projected, Weight, Bias, Initial, "
                           "Lengths, Epilogue>(args).run()",
                           layer.is_lstm, layer.is_reversed, directions_, layout.width, layout.blocks, kept_lines));
  }

 private:
  std::int64_t blocks_for(const std::vector<std::int64_t>& bounds, int /*phase*/) const override {
    return divide_up(bounds[1], RecurrenceLayout::kRows) * directions_ * cluster_;
  }

  std::int64_t directions_;
};

class RecurrenceFamily final : public KernelFamily {
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    const Card& card = card_of(plan.target);
    const auto width = static_cast<int>(kernel.head->inputs[prim::Recurrence::kWeight].dim(1).offset());
    int blocks = 1;
    while (card.uses_sm90_kernels && blocks < card.max_cluster_blocks &&
           std::int64_t{kVectorBytes} * width * width > blocks * kRecurrenceShareBytes)
      blocks *= 2;
    const RecurrenceLayout layout{width, blocks};
    const int room = card.shared_bytes_per_block / kVectorBytes - layout.fixed_vectors;
    return std::make_unique<RecurrenceRoutine>(plan, kernel, layout, std::min(width, room / layout.units));
  }
};

}  // namespace

const KernelFamily& recurrence_family() {
  static const RecurrenceFamily kFamily;
  return kFamily;
}

}  // namespace steppe::cuda
