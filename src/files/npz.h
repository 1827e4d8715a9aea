// NumPy's format for several arrays: a zip archive of .npy files.
#pragma once

#include <string_view>
#include <vector>

#include "steppe/tensor_files.h"

namespace steppe::files {

constexpr std::string_view kZipMagic = "PK";

/// With no `is_needed`, every member is.
std::vector<NamedTensor> parse_npz(std::string_view bytes, const NameFilter& is_needed = {});

}  // namespace steppe::files
