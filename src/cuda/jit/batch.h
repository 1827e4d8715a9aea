// Several kernels in one compilation. NVRTC spends as long on starting and on a small kernel's headers as on the kernel
// itself. A kernel's machine code is the same in any batch as it is alone, but for the addresses of the math
// library's tables.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "cuda/codegen/routine.h"

namespace steppe::cuda {

/// Divides `sources`, by index, into batches that keep `cores` busy to the end. The longest comes first. A batch of
/// several is expected to compile within `most_ms`.
std::vector<std::vector<std::size_t>> divide_into_batches(std::span<const KernelSource* const> sources, int cores,
                                                          int most_ms);

/// One translation unit for the kernels of a batch.
struct BatchSource {
  std::string text;
  /// The name that each kernel has in it.
  std::vector<std::string> entries;
};

BatchSource join_sources(std::span<const KernelSource* const> members);

}  // namespace steppe::cuda
