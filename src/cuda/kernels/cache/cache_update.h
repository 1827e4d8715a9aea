// Appends to the caches of one layer in a single launch, in place if the caller has bound them so: cache_update.cuh.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cuda/kernels/merged_launch.h"

namespace steppe::cuda {

/// Of kernels that may run side by side: those that update caches, and the maps of as many tokens that can go with
/// them, such as the queries' rotation. Empty if none updates a cache.
std::vector<int> cache_updates_and_companions(const Plan& plan, const std::vector<int>& kernels);

/// The buffer of the input that the kernel updates, if its result is an output that could lie there.
std::optional<int> overwritable_input(const Plan& plan, const Kernel& kernel);

/// `may_be_in_place` says for each kernel that it has an overwritable input, which no other kernel reads.
std::unique_ptr<MergedRoutine> make_cache_routine(const Plan& plan, const std::vector<int>& kernels,
                                                  const std::vector<bool>& may_be_in_place);

}  // namespace steppe::cuda
