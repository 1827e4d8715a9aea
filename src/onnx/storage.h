#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "base/system.h"

namespace steppe::onnx {

/// Bytes, and what keeps them alive.
struct SharedBytes {
  std::string_view bytes;
  std::shared_ptr<void> owner;
};

/// The memory that a model's tensors point into: the model's own bytes, and the files of its external data.
class Storage {
 public:
  /// For bytes that the caller keeps alive.
  Storage() = default;
  /// An empty `data_folder` stands for the file's own.
  static Storage of_file(const std::filesystem::path& path, const std::filesystem::path& data_folder = {});
  static Storage of_bytes(std::string bytes, const std::filesystem::path& data_folder = {});

  const SharedBytes& model() const { return model_; }
  /// Missing for a model that came as bytes.
  const std::optional<std::filesystem::path>& path() const { return path_; }
  /// Where external data is looked for. Empty for a model that came as bytes with no folder.
  const std::filesystem::path& data_folder() const { return data_folder_; }
  /// Whether `file` is the model or holds its external data, by whatever name.
  bool reads(const std::filesystem::path& file) const;
  /// The whole of the file that a tensor names, if `locate_data` admits it.
  SharedBytes external(std::string_view location);
  /// Counts memory that the file's size does not bound, and fails once the model has asked for too much of it.
  void count_expansion(std::int64_t bytes);

  void require_unchanged() const;
  void release_pages() const;

 private:
  SharedBytes map(const std::filesystem::path& path);

  SharedBytes model_;
  std::optional<std::filesystem::path> path_;
  std::filesystem::path data_folder_;
  std::map<std::filesystem::path, std::shared_ptr<MappedFile>> files_;
  std::int64_t expanded_bytes_ = 0;
};

}  // namespace steppe::onnx
