#pragma once

#include <memory>
#include <vector>

#include "cuda/kernels/matmul/skinny/product.h"
#include "cuda/kernels/merged_launch.h"

namespace steppe::cuda::skinny {

/// One launch for siblings, and for the norm before them unless that is null.
std::unique_ptr<MergedRoutine> make_routine(const Plan& plan, const std::vector<Product>& products, const Kernel* norm);

}  // namespace steppe::cuda::skinny
