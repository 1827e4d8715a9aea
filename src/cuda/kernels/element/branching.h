// A kernel whose result is a constant wherever a condition fails, as round a pasted mask, skips its work there.
#pragma once

#include "plan/fused_code.h"

namespace steppe::cuda {

/// The select that gives the kernel's result, if it chooses between sampling a tensor and a constant. Otherwise null.
Value find_costly_choice(const Kernel& kernel);

/// Has `code` compute the costly side of that choice only in threads that need it.
void branch_round_costly_choice(const Kernel& kernel, ProgramWriter& writer, FusedCode& code);

/// Without vectors, a thread of such a kernel takes a few elements of one row, a warp apart. They share most of the
/// condition, and a warp's are close enough to agree on it.
Dim count_row_threads(const Shape& shape);
Points row_points(const Shape& shape, const Expr& thread, ProgramWriter& writer);

}  // namespace steppe::cuda
