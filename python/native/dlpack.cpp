// Tensors to and from DLPack's capsules. _dlpack.py speaks the protocol round them, which is where streams are ordered.
#include <nanobind/ndarray.h>

#include <cstdlib>

#include "bindings.h"
#include "steppe/synchronize.h"

namespace steppe::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Lent = nb::ndarray<nb::ro>;

Code code_of(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return Code::Bool;
    case DType::kInt8:
    case DType::kInt16:
    case DType::kInt32:
    case DType::kInt64:
      return Code::Int;
    case DType::kUint8:
    case DType::kUint16:
    case DType::kUint32:
    case DType::kUint64:
      return Code::UInt;
    case DType::kBfloat16:
      return Code::Bfloat;
    default:
      return Code::Float;
  }
}

nb::dlpack::dtype dlpack_type(DType dtype) {
  return {static_cast<std::uint8_t>(code_of(dtype)), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType element_type(const Lent& lent) {
  const nb::dlpack::dtype found = lent.dtype();
  for (int code = 0; code <= static_cast<int>(DType::kFloat64); ++code) {
    if (dlpack_type(static_cast<DType>(code)) == found) return static_cast<DType>(code);
  }
  const std::string bits = std::to_string(found.bits);
  throw nb::buffer_error(
      (found.code == static_cast<std::uint8_t>(Code::Complex)
           ? "Steppe has no element type complex" + bits
           : "Steppe has no element type of " + bits + " bits with DLPack's code " + std::to_string(found.code))
          .c_str());
}

Device home_of(const Lent& lent) {
  const int type = lent.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return Device::cpu();
  if (type == nb::device::cuda::value || type == nb::device::cuda_managed::value) return Device::cuda(lent.device_id());
  throw nb::buffer_error(
      ("its DLPack device type is " + std::to_string(type) + ", but must be the CPU or CUDA").c_str());
}

bool is_dense(const Lent& lent) {
  if (lent.size() == 0) return true;
  std::int64_t stride = 1;
  for (std::size_t axis = lent.ndim(); axis-- > 0;) {
    if (lent.shape(axis) != 1 && lent.stride(axis) != stride) return false;
    stride *= static_cast<std::int64_t>(lent.shape(axis));
  }
  return reinterpret_cast<std::uintptr_t>(lent.data()) % lent.itemsize() == 0;
}

/// An enqueued run may be the last to hold it, on a thread that has released the GIL.
void give_back(Lent* lent) {
  const Locked locked;
  delete lent;
}

/// The tensor, whether it may be written, and None. If the elements are not dense, the tensor is the run of bytes that
/// holds them, and the third entry says where they lie: their type, shape, first offset and strides, both in bytes.
nb::tuple take_capsule(nb::handle capsule) {
  const auto lent = std::shared_ptr<Lent>(new Lent, give_back);
  nb::ndarray<> writable;
  const bool is_writable = nb::try_cast(capsule, writable, /*convert=*/false);
  if (is_writable) {
    *lent = Lent(writable);
  } else if (!nb::try_cast(capsule, *lent, /*convert=*/false)) {
    throw nb::buffer_error("it is no DLPack capsule, or one that has been used");
  }
  const DType dtype = element_type(*lent);
  const Device device = home_of(*lent);
  auto* first = static_cast<std::byte*>(const_cast<void*>(lent->data()));
  const std::vector<std::int64_t> shape(lent->shape_ptr(), lent->shape_ptr() + lent->ndim());
  if (is_dense(*lent)) return nb::make_tuple(Tensor(dtype, shape, first, lent, device), is_writable, nb::none());

  const auto width = static_cast<std::int64_t>(size_of(dtype));
  std::int64_t before = 0;
  std::int64_t after = width;
  nb::list extents;
  nb::list strides;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t reach = (shape[axis] - 1) * lent->stride(axis) * width;
    (reach < 0 ? before : after) += std::abs(reach);
    extents.append(shape[axis]);
    strides.append(lent->stride(axis) * width);
  }
  return nb::make_tuple(Tensor(DType::kUint8, {before + after}, first - before, lent, device), is_writable,
                        nb::make_tuple(std::string(name_of(dtype)).c_str(), extents, before, strides));
}

struct Loan {
  Tensor tensor;
  bool waits_at_end = false;
};

void end_loan(void* pointer) noexcept {
  const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
  if (loan->waits_at_end) synchronize_before_next_use(loan->tensor.device());
}

/// An object whose `__dlpack__` makes capsules of the tensor. With `waits_at_end`, the memory is used again only after
/// the GPU's work: the borrower's stream may be gone by then, so waiting for that alone is not safe.
template <class... Flags>
nb::object lend_as(const Tensor& tensor, bool waits_at_end) {
  const nb::capsule owner(new Loan{tensor, waits_at_end}, end_loan);
  const std::vector<std::size_t> shape(tensor.shape().begin(), tensor.shape().end());
  const Device device = tensor.device();
  return nb::cast(nb::ndarray<nb::array_api, Flags...>(
      tensor.data(), shape.size(), shape.data(), owner, nullptr, dlpack_type(tensor.dtype()),
      device.is_cuda() ? nb::device::cuda::value : nb::device::cpu::value, device.index));
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("take_capsule", take_capsule, nb::arg("capsule").none());
  module.def("lend", [](const Tensor& tensor, bool is_writable, bool waits_at_end) {
    return is_writable ? lend_as<>(tensor, waits_at_end) : lend_as<nb::ro>(tensor, waits_at_end);
  });
  module.def("synchronize", synchronize, nb::call_guard<Unlocked>());
}

}  // namespace steppe::python
