#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "steppe/tensor.h"

namespace steppe {

/// The arrays of a NumPy `.npy` or `.npz` file or of an ONNX `.pb` tensor, in host memory.
/// The members of a `.npz` have names, a `.pb` may have one, and a `.npy` has none.
STEPPE_API std::vector<NamedTensor> read_tensors(const std::filesystem::path& path);

using NameFilter = std::function<bool(const std::string&)>;
/// The same, but a member of a `.npz` that is no numeric array, such as one of strings, is an error only if `is_needed`
/// holds for its name. Otherwise it is left out.
STEPPE_API std::vector<NamedTensor> read_tensors(const std::filesystem::path& path, const NameFilter& is_needed);

/// Writes a host tensor as a `.npy` file, which appears whole or not at all.
/// NumPy has no bfloat16, so it is written as ml_dtypes writes it, as the type "<V2"; `read_tensors` reads it back.
STEPPE_API void write_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace steppe
