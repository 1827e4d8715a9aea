// The generated code that loads the mma.sync kernel's operands. sm80_copy.cuh says what it must provide.
#pragma once

#include <string>

#include "cuda/codegen/stage.h"
#include "cuda/kernels/matmul/sm80/tiles.h"

namespace steppe::cuda::sm80 {

struct Loader {
  /// The struct `LoaderA` or `LoaderB`.
  std::string source;
  LoaderCost cost;
};

/// Whether such operands may lie in shared memory with their lines side by side: see sm80_mn_major.cuh.
inline bool takes_mn_major(const OperandTraits& operand) { return operand.uses_tensor_cores() && operand.bytes() > 1; }

/// For that input of the kernel's product. The stack's lines are the rows of A or the columns of B.
Loader print_loader(const Plan& plan, const Kernel& kernel, Signature& signature, const OperandTraits& operand,
                    int input, const Stack& stack);

}  // namespace steppe::cuda::sm80
