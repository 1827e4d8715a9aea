// Copies many pasts to the start of their presents in one launch, for a model that concatenates: cache_copy.cuh.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cuda/kernels/merged_launch.h"

namespace steppe::cuda {

/// A copy of a dense input into evenly spaced rows. All but `rows` count vectors.
struct RowCopy {
  Expr rows;
  Expr length;
  Expr pitch;

  bool operator==(const RowCopy&) const = default;
};

std::optional<RowCopy> as_row_copy(const Plan& plan, const Kernel& kernel);

/// For up to `kMostCopies` kernels that have one `RowCopy`.
std::unique_ptr<MergedRoutine> make_copy_routine(const Plan& plan, const std::vector<int>& kernels);

}  // namespace steppe::cuda
