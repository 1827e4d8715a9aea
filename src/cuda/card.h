#pragma once

#include "cuda/chips.h"
#include "cuda/operands.h"
#include "ir/target.h"

namespace steppe::cuda {

struct Calibration;
struct TileTrial;

/// The largest parameter of a kernel, before CUDA 12.1 and from then on.
constexpr int kSmallParameterBytes = 4096;
constexpr int kLargeParameterBytes = 32764;

/// A GPU that plans are made for: one of this machine's, or a typical one.
class Card final : public Accelerator {
 public:
  /// A typical card.
  explicit Card(int capability, std::optional<Segment> segment = {});

  const OperandTraits& operand(DType dtype, Precision precision) const {
    return operand_for(dtype, precision, compute_capability);
  }

  /// Of a convolution or a product.
  const OperandTraits& operand(Value x, Value weight, Precision precision) const {
    const std::optional<ByteProduct> kind = byte_product_of(x, weight);
    return kind ? operand_for(*kind) : operand(x.dtype(), precision);
  }

  std::string name() const override;
  bool multiplies(DType dtype) const override { return operand(dtype, Precision::kFp32).dtype == dtype; }
  bool multiplies(ByteProduct kind) const override { return compute_capability >= operand_for(kind).first_chip; }
  DType operand_dtype(DType dtype, Precision precision) const override;
  bool fuses_attention(DType dtype, Precision precision, const Dim& head_size, const Dim& value_size) const override;
  Value lower_conv(const MatrixWork& work, const prim::Conv& conv) const override;
  Value lower_matmul(const MatrixWork& work, const prim::MatMul& product, bool may_store_x) const override;
  Value lower_quantized_matmul(const MatrixWork& work, const QuantizedWeight& weight) const override;
  Value lower_depthwise(const DepthwiseWork& work) const override;
  OperandLayout layout_of(const Node& head, int input) const override;
  int launches_of(const Node& head) const override;
  Expr scratch_bytes(const Node& head) const override;

  /// 90 for sm_90.
  int compute_capability;
  const Chip* chip;
  /// With 0, it stands for every card of its chip: kernels keep all their tiles, and can only be compiled.
  int multiprocessors = chip->multiprocessors;
  int shared_bytes_per_block = chip->shared_kibibytes << 10;
  /// The most blocks in a cluster, where the chip has clusters. Part of a GPU, as MPS lends it, may allow fewer.
  int max_cluster_blocks = 8;
  int max_parameter_bytes = kLargeParameterBytes;
  /// Whether kernels may use wgmma, TMA and clusters.
  bool uses_sm90_kernels;
  /// The row whose rates the mma.sync kernel's cost model starts from, and what was measured of this card, if anything.
  const Chip* rates = chip;
  std::shared_ptr<const Calibration> calibration;
  /// Only while it is being calibrated.
  std::shared_ptr<TileTrial> trial;
};

/// Fails unless Steppe can run on this GPU of the machine.
Card card_of_device(int device);

/// Of a target that is a GPU.
inline const Card& card_of(const Target& target) { return static_cast<const Card&>(*target.accelerator); }

/// Gives `target` a copy of its card, which the caller may change.
Card& detach_card(Target& target);

}  // namespace steppe::cuda
