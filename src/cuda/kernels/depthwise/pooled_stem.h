// The kernel for a stem and its max pool: pooled_stem.cuh.
#pragma once

#include <memory>

#include "cuda/codegen/generated_routine.h"
#include "cuda/kernels/depthwise/pooled_stem_layout.cuh"

namespace steppe::cuda::depthwise {

/// Whether it serves this work, which has a convolution.
bool suits_pooled_stem(const DepthwiseWork& work, const OperandTraits& operand);
/// From [output, taps..., channel] to the order in which threads read their fragments.
Value pack_pooled_stem(const DepthwiseWork& work, const OperandTraits& operand);
std::unique_ptr<GeneratedRoutine> make_pooled_stem_routine(const Plan& plan, const Kernel& kernel);

}  // namespace steppe::cuda::depthwise
