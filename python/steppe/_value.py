"""A tensor in host or GPU memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import numpy as np
import numpy.typing as npt

from . import _arrays, _dlpack, _dtypes, _native, errors
from ._devices import device_of_vendor
from ._streams import DEFAULT_STREAM, RunHandle


class OrtValue:
    """A dense tensor on one device. Make one with `from_dlpack` or one of the `ortvalue_from_` methods."""

    def __init__(self, tensor: _native.Tensor) -> None:
        self._tensor = tensor
        self._is_writable = True
        # Another library's GPU tensor, whose memory this is, or the handle of the enqueued run that writes it.
        self._producer: object = None

    @classmethod
    def _from_run(cls, tensor: _native.Tensor, handle: RunHandle | None) -> OrtValue:
        value = cls(tensor)
        value._producer = handle
        return value

    @classmethod
    def from_dlpack(cls, data: object, /) -> OrtValue:
        """Shares the memory of a contiguous tensor of PyTorch, CuPy, NumPy or the like, or of a DLPack capsule.

        Each use of the value follows the work that the tensor's library has queued on its current stream.
        """
        tensor, is_writable, layout = _dlpack.borrow(data)
        if layout is not None:
            raise errors.InvalidArgument(
                f"the tensor has shape {layout[1]} and strides of {layout[3]} bytes, but must be contiguous and "
                "aligned to be shared. Copy it, or pass it straight to run, which takes any strides"
            )
        value = cls(tensor)
        value._is_writable = is_writable
        value._producer = data if _dlpack.is_on_gpu(data) else None
        return value

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: npt.ArrayLike, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU the value shares a writable, contiguous array's memory; otherwise it holds a copy."""
        device = device_of_vendor(device_type, device_id, vendor_id)
        tensor = _arrays.to_tensor(numpy_obj)
        can_share = not device.is_cuda and isinstance(numpy_obj, np.ndarray) and numpy_obj.flags.writeable
        return cls(tensor if can_share else tensor.copy_to(device))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: npt.ArrayLike, /, onnx_element_type: int) -> OrtValue:
        """Takes the array's bits as another type of the same width, such as uint16 as bfloat16."""
        array, dtype = np.asarray(data), _dtypes.parse(onnx_element_type)
        if _dtypes.name_of(array.dtype) is None or array.dtype.itemsize != _dtypes.size_of(dtype):
            raise errors.InvalidArgument(
                f"the array has type {array.dtype.name}, but must have a numeric type as wide as {dtype}"
            )
        if dtype == "bool":
            return cls.ortvalue_from_numpy(array.view(np.bool_))
        dense = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED", "WRITEABLE"])
        return cls(_native.Tensor.borrow_array(dense, dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: npt.DTypeLike | int,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Uninitialised memory, as for an output."""
        device = device_of_vendor(device_type, device_id, vendor_id)
        return cls(_native.Tensor.allocate(_dtypes.parse(element_type), [int(extent) for extent in shape], device))

    def numpy(self) -> _arrays.Array:
        """The elements: a view of host memory, or a copy of GPU memory."""
        if self._tensor.device.is_cuda:
            return _arrays.to_array(self._ready().copy_to(_native.Device.cpu()))
        array = _arrays.to_array(self._ready())
        array.flags.writeable = self._is_writable
        return array

    def update_inplace(self, np_arr: _arrays.TensorLike) -> None:
        """Overwrites the elements with others of the same type and shape, from any device. The address stays."""
        self._require_writable()
        source = (
            np_arr._ready() if isinstance(np_arr, OrtValue) else _arrays.to_tensor(np_arr, None, self._tensor.dtype)
        )
        source.copy_into(self._ready())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> _arrays.Array:
        if copy is False and self._tensor.device.is_cuda:
            raise errors.InvalidArgument(f"the value is on {self._tensor.device}, so NumPy needs a copy")
        array = self.numpy()
        return np.asarray(array, dtype) if copy is None else np.array(array, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        device = self._tensor.device
        return _dlpack.CUDA if device.is_cuda else _dlpack.CPU, device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Lends the memory. For an enqueued run's output, that waits for the run unless `stream` is the run's."""
        tensor, is_writable = self._tensor, self._is_writable
        # The stream whose order Steppe's next use of the memory will follow by itself.
        followed = DEFAULT_STREAM
        moves = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if moves and (copy is False or tuple(dl_device or ()) != (_dlpack.CPU, 0)):
            raise BufferError(f"the value is on {tensor.device}, and can be lent only there, or copied to the CPU")
        if moves or copy:
            tensor, is_writable = self._ready().copy_to(_native.Device.cpu() if moves else tensor.device), True
        elif isinstance(self._producer, RunHandle):
            followed = self._producer._stream
            if stream != _dlpack.NO_ORDERING:
                self._ready(stream or DEFAULT_STREAM)
        elif self._producer is not None:
            # The memory is another library's, which knows what is still to be written to it.
            return _dlpack.capsule(self._producer, stream, max_version)
        if not is_writable and (max_version is None or max_version[0] < 1):
            raise BufferError("the value is read-only, which DLPack can say only from version 1.0")
        # Steppe reuses the memory as soon as it is given back.
        waits = tensor.device.is_cuda and (stream or DEFAULT_STREAM) not in (followed, _dlpack.NO_ORDERING)
        return _native.lend(tensor, is_writable, waits).__dlpack__(max_version=max_version)

    def shape(self) -> list[int]:
        return self._tensor.shape

    def data_type(self) -> str:
        """Such as "tensor(float)"."""
        return _dtypes.onnx_type(self._tensor.dtype)

    def element_type(self) -> int:
        """The type's number in onnx.TensorProto."""
        return _dtypes.onnx_number(self._tensor.dtype)

    def tensor_size_in_bytes(self) -> int:
        return math.prod(self._tensor.shape) * _dtypes.size_of(self._tensor.dtype)

    def data_ptr(self) -> int:
        return self._tensor.address

    def device_name(self) -> str:
        """Either "cpu" or "cuda"."""
        return "cuda" if self._tensor.device.is_cuda else "cpu"

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def has_value(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"OrtValue({self._tensor.dtype}{self._tensor.shape} on {self._tensor.device})"

    # ONNX Runtime's class wraps another, which programs unwrap to fill an OrtValueVector.
    def _get_c_value(self) -> OrtValue:
        return self

    _ortvalue = property(_get_c_value)

    def _ready(self, stream: int | None = None) -> _native.Tensor:
        """The tensor, for work that Steppe is about to queue, on the caller's `stream` if there is one."""
        if self._producer is not None:
            _dlpack.follow(self._producer, stream if self._tensor.device.is_cuda else None)
        return self._tensor

    def _require_writable(self) -> None:
        if not self._is_writable:
            raise errors.InvalidArgument(
                "the value shares a read-only tensor's memory, so nothing may be written to it"
            )


class OrtValueVector(list[OrtValue]):
    """The inputs or the outputs of `InferenceSession.run_with_ortvaluevector`."""

    def push_back(self, value: object) -> None:
        """Takes an `OrtValue`, or shares a DLPack tensor."""
        self.append(value if isinstance(value, OrtValue) else OrtValue.from_dlpack(value))

    def reserve(self, count: int) -> None:
        """Has no effect."""

    def shrink_to_fit(self) -> None:
        """Has no effect."""

    def element_type_at(self, index: int) -> int:
        return self[index].element_type()

    def dlpack_at(self, index: int) -> Any:
        return self[index].__dlpack__()

    def to_dlpacks(self, to_tensor: Callable[[Any], Any] | None) -> list[Any]:
        """A capsule for each value, or what `to_tensor` makes of it."""
        capsules = [value.__dlpack__() for value in self]
        return capsules if to_tensor is None else [to_tensor(capsule) for capsule in capsules]
