// The interface of a kernel family. docs/adding-a-kernel.md describes the contract.
#pragma once

#include <memory>

#include "cuda/codegen/generated_routine.h"

namespace steppe::cuda {

/// One folder of `kernels/`: device source, the layouts that it shares with the host, and the host's side.
class KernelFamily {
 public:
  virtual ~KernelFamily() = default;

  /// How it wants an input of its head. By default, generated code loads that.
  virtual OperandLayout layout_of(int /*input*/) const { return {}; }
  /// The most launches that one kernel takes, and the memory that they share.
  virtual int launches_of(const Node& /*head*/) const { return 1; }
  virtual Expr scratch_bytes(const Node& /*head*/) const { return 0; }
  /// Generates a kernel's variants. The routine chooses among them in each run, and describes the launch.
  virtual std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const = 0;
};

/// A family whose routine is all that it has to say.
template <class RoutineType, class Base = KernelFamily>
class FamilyOf : public Base {
 public:
  std::unique_ptr<GeneratedRoutine> make_routine(const Plan& plan, const Kernel& kernel) const override {
    return std::make_unique<RoutineType>(plan, kernel);
  }
};

/// These return nothing for work that the family does not take. Packing a weight is made of ordinary nodes, which the
/// setup steps compute.
class MatrixFamily : public KernelFamily {
 public:
  virtual Value lower_conv(const MatrixWork& /*work*/, const prim::Conv& /*conv*/,
                           const OperandTraits& /*operand*/) const {
    return {};
  }
  virtual Value lower_matmul(const MatrixWork& work, const prim::MatMul& product, const OperandTraits& operand,
                             bool may_store_x) const = 0;
};

class AttentionFamily : public KernelFamily {
 public:
  virtual bool accepts(const Card& card, const OperandTraits& operand, const Dim& head_size,
                       const Dim& value_size) const = 0;
};

}  // namespace steppe::cuda
