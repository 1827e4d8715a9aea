#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "onnx/storage.h"
#include "steppe/tensor.h"

namespace steppe::onnx {

/// NumPy's limit. It keeps a damaged file from asking for a tensor of a million axes.
constexpr std::size_t kMaxRank = 64;

/// The type for a value of TensorProto.DataType, if Steppe has it.
STEPPE_API std::optional<DType> dtype_of(std::int64_t element_type);
STEPPE_API std::int64_t element_type_of(DType dtype);
/// "float32", "string", "float8e4m3fn" and so on.
STEPPE_API std::string element_type_name(std::int64_t element_type);

/// The elements of a narrow type, as the file packs them.
struct PackedTensor {
  std::vector<std::int64_t> shape;
  Tensor bytes;  ///< A uint8 vector.
};

struct TensorProto {
  std::string name;
  std::int64_t element_type = 0;
  /// Both are missing when Steppe has no such element type, which matters only if a node reads the tensor.
  std::optional<Tensor> tensor;
  std::optional<PackedTensor> packed;
};

/// Elements that the file holds as they lie in memory are not copied, and so may be unaligned.
/// Bytes that are not a message throw a `protozero::exception`.
TensorProto read_tensor(std::string_view bytes, Storage& storage);
/// A SparseTensorProto, made dense.
TensorProto read_sparse_tensor(std::string_view bytes, Storage& storage);

}  // namespace steppe::onnx
