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

Model Model::with_functions(const Model& library) const {
  if (library.parsed_->functions.empty()) {
    const auto& path = library.parsed_->storage.path();
    fail(ErrorKind::kInvalidArgument, "{} was given for its ONNX functions, but has none",
         path ? quote(path->string()) : "a model");
  }
  const auto extended = std::make_shared<onnx::Model>(*parsed_);
  for (const auto& [key, function] : library.parsed_->functions) extended->functions[key] = function;
  extended->libraries.push_back(library.parsed_);
  return Model(extended);
}

const ModelInfo& Model::info() const { return parsed_->info; }

void onnx::release_pages(const Model& model) { model.storage.release_pages(); }

}  // namespace steppe
