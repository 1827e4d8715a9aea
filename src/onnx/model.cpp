#include "onnx/model.h"

#include "base/fail.h"
#include "onnx/import.h"
#include "onnx/reader.h"

namespace steppe {

Model Model::open(const std::filesystem::path& path) { return open(path, {}); }
Model Model::from_bytes(std::string bytes) { return from_bytes(std::move(bytes), {}); }

Model Model::open(const std::filesystem::path& path, const std::filesystem::path& data_folder) {
  return Model(onnx::read_model(onnx::Storage::of_file(path, data_folder), quote(path.string())));
}

Model Model::from_bytes(std::string bytes, const std::filesystem::path& data_folder) {
  return Model(onnx::read_model(onnx::Storage::of_bytes(std::move(bytes), data_folder), "the data"));
}

const ModelInfo& Model::info() const { return parsed_->info; }

void onnx::release_pages(const Model& model) { model.storage.release_pages(); }

}  // namespace steppe
