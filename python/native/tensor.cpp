// Tensors meet NumPy through the buffer protocol, as bytes, so types that only ml_dtypes knows need no special case.
#include "steppe/tensor.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "bindings.h"
#include "steppe/device.h"
#include "steppe/session.h"

namespace steppe::python {
namespace {

using Shape = std::vector<std::int64_t>;

DType dtype_named(std::string_view name) {
  for (int code = 0; code <= static_cast<int>(DType::kFloat64); ++code) {
    if (name_of(static_cast<DType>(code)) == name) return static_cast<DType>(code);
  }
  throw Error(ErrorKind::kInvalidArgument, "Steppe has no element type " + std::string(name));
}

void release_buffer(Py_buffer* buffer) {
  const Locked locked;
  PyBuffer_Release(buffer);
  delete buffer;
}

Tensor borrow_array(nb::handle array, std::string_view dtype) {
  auto request = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array.ptr(), request.get(), PyBUF_ND) != 0) throw nb::python_error();
  const std::shared_ptr<Py_buffer> buffer(request.release(), release_buffer);
  Tensor tensor(dtype_named(dtype), Shape(buffer->shape, buffer->shape + buffer->ndim), buffer->buf, buffer);
  if (tensor.bytes() != static_cast<std::size_t>(buffer->len)) {
    throw Error(ErrorKind::kInvalidArgument, "the array's elements are not " + std::string(dtype));
  }
  return tensor;
}

Tensor borrow_pointer(std::uintptr_t address, std::string_view dtype, Shape shape, Device device) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): Python has no other way to pass an address.
  Tensor tensor(dtype_named(dtype), std::move(shape), reinterpret_cast<void*>(address), nullptr, device);
  if (tensor.size() > 0 && (address == 0 || address % size_of(tensor.dtype()) != 0)) {
    throw Error(ErrorKind::kInvalidArgument,
                "buffer_ptr is " + std::to_string(address) + ", but " + std::string(dtype) +
                    " needs an address that is a positive multiple of " + std::to_string(size_of(tensor.dtype())));
  }
  return tensor;
}

int export_bytes(PyObject* self, Py_buffer* view, int flags) {
  const Tensor& tensor = *nb::inst_ptr<Tensor>(self);
  if (tensor.device().is_cuda()) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "the tensor is in GPU memory");
    return -1;
  }
  // An empty tensor may have no address, and NumPy takes a null one as a request to allocate.
  void* data = tensor.data() != nullptr ? tensor.data() : self;
  return PyBuffer_FillInfo(view, self, data, static_cast<Py_ssize_t>(tensor.bytes()), /*readonly=*/0, flags);
}

}  // namespace

void bind_tensor(nb::module_& module) {
  nb::class_<Device>(module, "Device")
      .def_static("cpu", Device::cpu)
      .def_static("cuda", Device::cuda)
      .def_prop_ro("is_cuda", &Device::is_cuda)
      .def_ro("index", &Device::index)
      .def("__str__", [](Device device) { return name_of(device); });

  static std::array<PyType_Slot, 2> slots{{{Py_bf_getbuffer, reinterpret_cast<void*>(export_bytes)}, {0, nullptr}}};
  const nb::call_guard<Unlocked> unlocked;
  nb::class_<Tensor>(module, "Tensor", nb::type_slots(slots.data()))
      .def_static("borrow_array", borrow_array)
      .def_static("borrow_pointer", borrow_pointer)
      .def_static(
          "allocate",
          [](std::string_view dtype, Shape shape, Device device) {
            return allocate(dtype_named(dtype), std::move(shape), device);
          },
          unlocked)
      .def_prop_ro("dtype", [](const Tensor& tensor) { return name_of(tensor.dtype()); })
      .def_prop_ro("shape", &Tensor::shape)
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("address", [](const Tensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data()); })
      .def("copy_to", copy_to, unlocked)
      .def("copy_into", copy, unlocked);
}

}  // namespace steppe::python
