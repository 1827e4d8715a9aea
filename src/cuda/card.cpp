#include "cuda/card.h"

#include <fmt/core.h>

#include "base/switches.h"
#include "cuda/kernels/depthwise/lowering.h"
#include "cuda/kernels/families.h"
#include "cuda/kernels/matmul/skinny/packing.h"

namespace steppe::cuda {

Card::Card(int capability, std::optional<Segment> segment)
    : compute_capability(capability),
      chip(&chip_for(capability, segment)),
      uses_sm90_kernels(has_wgmma(capability) && !switches::kNoHopperKernels.is_on()) {
  if (switches::kSmallParameters.is_on()) max_parameter_bytes = kSmallParameterBytes;
  if (const auto other = static_cast<int>(switches::kRatesOf.number(0))) rates = &chip_for(other);
}

std::string Card::name() const { return fmt::format("sm_{}", compute_capability); }

DType Card::operand_dtype(DType dtype, Precision precision) const {
  return multiplies(dtype) ? operand(dtype, precision).dtype : dtype;
}

bool Card::fuses_attention(DType dtype, Precision precision, const Dim& head_size, const Dim& value_size) const {
  return attention_family(*this).accepts(*this, operand(dtype, precision), head_size, value_size);
}

Value Card::lower_conv(const MatrixWork& work, const prim::Conv& conv) const {
  for (const MatrixFamily* family : matrix_families(*this)) {
    if (const Value lowered = family->lower_conv(work, conv, operand(work.x, work.weight, work.precision)))
      return lowered;
  }
  return {};
}

Value Card::lower_matmul(const MatrixWork& work, const prim::MatMul& product, bool may_store_x) const {
  for (const MatrixFamily* family : matrix_families(*this)) {
    if (const Value lowered =
            family->lower_matmul(work, product, operand(work.x, work.weight, work.precision), may_store_x))
      return lowered;
  }
  return {};
}

Value Card::lower_quantized_matmul(const MatrixWork& work, const QuantizedWeight& weight) const {
  return skinny::quantized_matmul(work, weight, operand(work.x.dtype(), work.precision));
}

Value Card::lower_depthwise(const DepthwiseWork& work) const { return depthwise::lower(work, *this); }

OperandLayout Card::layout_of(const Node& head, int input) const { return family_of(head, *this).layout_of(input); }
int Card::launches_of(const Node& head) const { return family_of(head, *this).launches_of(head); }
Expr Card::scratch_bytes(const Node& head) const { return family_of(head, *this).scratch_bytes(head); }

Card& detach_card(Target& target) {
  const auto card = std::make_shared<Card>(card_of(target));
  target.accelerator = card;
  return *card;
}

}  // namespace steppe::cuda
