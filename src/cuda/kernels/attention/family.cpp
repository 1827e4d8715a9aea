// Which kernels serve an attention.
#include "cuda/kernels/attention/routine.h"
#include "cuda/kernels/families.h"

namespace steppe::cuda {
namespace {

constexpr int kMaxHeadSize = 512;

class Family final : public AttentionFamily {
 public:
  explicit Family(bool has_wgmma) : has_wgmma_(has_wgmma) {}

  bool accepts(const Card& card, const OperandTraits& operand, const Dim& head_size,
               const Dim& value_size) const override {
    const auto is_usual = [](const Dim& size) {
      return size.is_constant() && size.offset() > 0 && size.offset() <= kMaxHeadSize;
    };
    if (!is_usual(head_size) || !is_usual(value_size)) return false;
    const HeadSizes sizes{static_cast<int>(head_size.offset()), static_cast<int>(value_size.offset())};
    return sm80_attention_fits(card, operand, sizes) ||
           (operand.dtype == DType::kFloat32 && fma_attention_fits(card, sizes));
  }

  OperandLayout layout_of(int input) const override {
    using enum prim::Attention::Operand;
    return {.is_direct = input == kQueries || input == kKeys || input == kValues, .avoids_flips = has_wgmma_};
  }

  int launches_of(const Node& head) const override { return AttentionScratch(head, has_wgmma_).launches(); }
  Expr scratch_bytes(const Node& head) const override { return AttentionScratch(head, has_wgmma_).bytes; }

  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    auto routine = std::make_unique<AttentionRoutine>(plan, kernel, AttentionScratch(*kernel.head, has_wgmma_));
    if (sm80_attention_fits(routine->card(), routine->operand, routine->sizes)) {
      const bool uses_wgmma = has_wgmma_ && sm90_attention_fits(*routine, kernel);
      routine->add_kernel(make_sm80_attention(*routine, uses_wgmma));
      if (uses_wgmma) routine->add_kernel(make_sm90_attention(*routine, kernel));
    } else {
      routine->add_kernel(make_fma_attention(*routine));
    }
    if (decoding_attention_fits(*routine, kernel)) routine->add_kernel(make_decoding_attention(*routine, plan, kernel));
    routine->add_combining_kernel();
    return routine;
  }

 private:
  bool has_wgmma_;
};

}  // namespace

const AttentionFamily& sm80_attention_family() {
  static const Family kFamily(/*has_wgmma=*/false);
  return kFamily;
}

const AttentionFamily& sm90_attention_family() {
  static const Family kFamily(/*has_wgmma=*/true);
  return kFamily;
}

}  // namespace steppe::cuda
