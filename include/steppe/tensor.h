#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "steppe/error.h"

namespace steppe {

enum class DType : std::uint8_t {
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
};

/// Bytes in one element.
STEPPE_API std::size_t size_of(DType dtype);
/// NumPy's name for the type, such as "float32".
STEPPE_API std::string_view name_of(DType dtype);
/// "float32[1,3,224,224]".
STEPPE_API std::string describe(DType dtype, const std::vector<std::int64_t>& shape);

struct Device {
  enum class Kind : std::uint8_t { kCpu, kCuda };
  Kind kind = Kind::kCpu;
  int index = 0;

  static Device cpu() { return {}; }
  static Device cuda(int index = 0) { return {Kind::kCuda, index}; }
  bool is_cuda() const { return kind == Kind::kCuda; }
  bool operator==(const Device&) const = default;
};

/// "cpu" or "cuda:N".
STEPPE_API std::string name_of(Device device);

/// A dense row-major array in host or GPU memory. Copies share the elements.
class STEPPE_API Tensor {
 public:
  Tensor() = default;
  /// Uninitialised host memory.
  Tensor(DType dtype, std::vector<std::int64_t> shape);
  /// Wraps existing memory. `owner` lives as long as any copy of the tensor, and may be null.
  Tensor(DType dtype, std::vector<std::int64_t> shape, void* data, std::shared_ptr<void> owner, Device device = {});

  DType dtype() const { return dtype_; }
  const std::vector<std::int64_t>& shape() const { return shape_; }
  Device device() const { return device_; }
  std::int64_t size() const { return size_; }
  std::size_t bytes() const { return static_cast<std::size_t>(size_) * size_of(dtype_); }
  void* data() const { return data_; }
  template <class T>
  T* data_as() const {
    return static_cast<T*>(data_);
  }
  /// Whether a copy of the tensor keeps its memory alive.
  bool has_owner() const { return owner_ != nullptr; }

 private:
  DType dtype_ = DType::kFloat32;
  std::vector<std::int64_t> shape_{0};
  std::int64_t size_ = 0;
  void* data_ = nullptr;
  std::shared_ptr<void> owner_;
  Device device_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace steppe
