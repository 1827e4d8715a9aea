#pragma once

#include "cuda/kernels/depthwise/schedule.h"

namespace steppe::cuda::depthwise {

/// A `prim::Depthwise` with its weights laid out, or nothing if the kernel does not take it.
Value lower(const DepthwiseWork& work, const Card& card);

}  // namespace steppe::cuda::depthwise
