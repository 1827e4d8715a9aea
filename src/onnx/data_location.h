// Which files a model may read as external data. The model is untrusted, and its weights can reach its outputs.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>

namespace steppe::onnx {

/// The regular file that `location` names in `folder`, with every link followed. Fails unless it lies in that folder or
/// below it, beside the target of `model`, or among the blobs of the Hugging Face cache that holds either.
std::filesystem::path locate_data(std::string_view location, const std::filesystem::path& folder,
                                  const std::optional<std::filesystem::path>& model);

}  // namespace steppe::onnx
