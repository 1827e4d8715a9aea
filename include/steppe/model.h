#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "steppe/tensor.h"

namespace steppe {

namespace onnx {
struct Model;
}

/// A dimension as the file declares it: a number, a name, or neither.
struct DeclaredDim {
  std::optional<std::int64_t> extent;
  std::string name;
};

/// What an input or output is, if not a tensor. Such a value travels as two tensors. The one under its own name is a
/// vector of all its items' elements. The other, under `shapes_name`, is int64 with a row for each item: its rank, its
/// extents, and then ones up to the greatest rank. An empty optional has neither rows nor columns.
enum class Container : std::uint8_t { kNone, kSequence, kOptional, kOptionalSequence, kShapes };

inline std::string shapes_name(const std::string& container) { return container + "#shapes"; }

struct ValueInfo {
  std::string name;
  std::optional<DType> dtype;                     ///< Missing when the file gives no plain numeric tensor type.
  std::optional<std::vector<DeclaredDim>> shape;  ///< Missing when the file gives no rank.
  /// For int4, the 8-bit floats and their kin, the number in ONNX's TensorProto.DataType. The tensor is then uint8,
  /// with one element's code in each byte.
  std::int64_t narrow_type = 0;
  /// The entries of `kShapes` come after those that the file declares.
  Container container = Container::kNone;
};

/// The declared type and shape, such as "float32[N,3,224,224]", safe to print on a terminal.
STEPPE_API std::string describe(const ValueInfo& value);

struct ModelInfo {
  std::vector<ValueInfo> inputs;           ///< Those that a caller must feed.
  std::vector<ValueInfo> optional_inputs;  ///< Those with a default in the file, which a caller may replace.
  std::vector<ValueInfo> outputs;
  std::int64_t opset = 0;  ///< Of the default domain.
  std::int64_t ir_version = 0;
  std::int64_t model_version = 0;
  std::int64_t node_count = 0;
  std::string producer;
  std::string graph_name;
  std::string domain;
  std::string description;
  std::map<std::string, std::string> metadata;
  std::string graph_description;
};

/// A parsed ONNX file. Copies share it.
class STEPPE_API Model {
 public:
  /// Maps the file into memory; weights are read when a session loads.
  static Model open(const std::filesystem::path& path);
  static Model from_bytes(std::string bytes);
  /// The same, with the model's external data in `data_folder`. An empty path names none.
  static Model open(const std::filesystem::path& path, const std::filesystem::path& data_folder);
  static Model from_bytes(std::string bytes, const std::filesystem::path& data_folder);

  /// This model, with the ONNX functions of `library` too. A node runs the function that has its domain and operator's
  /// name. Those of `library` take precedence over this model's own, and over Steppe's operators.
  Model with_functions(const Model& library) const;

  const ModelInfo& info() const;

  // For Steppe's own use.
  explicit Model(std::shared_ptr<const onnx::Model> parsed) : parsed_(std::move(parsed)) {}
  const onnx::Model& parsed() const { return *parsed_; }

 private:
  std::shared_ptr<const onnx::Model> parsed_;
};

}  // namespace steppe
