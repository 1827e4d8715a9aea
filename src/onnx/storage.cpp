#include "onnx/storage.h"

#include <algorithm>
#include <system_error>

#include "base/fail.h"
#include "onnx/data_location.h"

namespace steppe::onnx {

namespace fs = std::filesystem;

Storage Storage::of_file(const fs::path& path, const fs::path& data_folder) {
  Storage storage;
  storage.model_ = storage.map(path);
  storage.path_ = path;
  storage.data_folder_ = data_folder;
  if (data_folder.empty()) storage.data_folder_ = path.has_parent_path() ? path.parent_path() : fs::path(".");
  return storage;
}

Storage Storage::of_bytes(std::string bytes, const fs::path& data_folder) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  Storage storage;
  storage.model_ = {*owner, owner};
  storage.data_folder_ = data_folder;
  return storage;
}

SharedBytes Storage::map(const fs::path& path) {
  auto found = files_.find(path);
  if (found == files_.end()) found = files_.emplace(path, std::make_shared<MappedFile>(path)).first;
  return {found->second->bytes(), found->second};
}

SharedBytes Storage::external(std::string_view location) {
  if (data_folder_.empty()) {
    fail(ErrorKind::kInvalidModel,
         "its data is in the file {}, which only a model opened by its path can find. For a model given as bytes, name "
         "the folder of its external data.",
         quote(location));
  }
  return map(locate_data(location, data_folder_, path_));
}

void Storage::count_expansion(std::int64_t bytes) {
  // As much as a protobuf file could hold of dense tensors.
  constexpr std::int64_t kMost = std::int64_t{1} << 31;
  if (bytes > kMost - expanded_bytes_) {
    fail(ErrorKind::kUnsupported,
         "it takes {} bytes when expanded, but a model's sparse tensors and external bools may take at most 2 GiB in "
         "all",
         bytes);
  }
  expanded_bytes_ += bytes;
}

bool Storage::reads(const fs::path& file) const {
  std::error_code ignored;
  return std::ranges::any_of(files_, [&](const auto& entry) { return fs::equivalent(entry.first, file, ignored); });
}

void Storage::require_unchanged() const {
  for (const auto& entry : files_) entry.second->require_unchanged();
}

void Storage::release_pages() const {
  for (const auto& entry : files_) entry.second->release_pages();
}

}  // namespace steppe::onnx
