"""Other libraries' tensors, through DLPack.

All of Steppe's streams follow CUDA's default stream. So that is the stream that a producer is asked to order after its
own, which it does on the GPU, with no wait for the host. For an enqueued run, the caller's stream takes that place.
"""

from __future__ import annotations

import sys
from typing import Any, cast

import numpy as np

from . import _dtypes, _native, errors
from ._streams import DEFAULT_STREAM, RunHandle

# DLPack's numbers for devices and streams.
CPU, CUDA, _CUDA_MANAGED = 1, 2, 13
NO_ORDERING = -1
_VERSION = (1, 0)
# Where elements lie in a run of bytes: their type and shape, the first one's offset, and the strides.
_Layout = tuple[str, list[int], int, list[int]]


def _is_pytorch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_gpu(value: Any) -> bool:
    if _is_pytorch(value):
        return bool(value.is_cuda)
    try:
        return value.__dlpack_device__()[0] in (CUDA, _CUDA_MANAGED)
    except (AttributeError, BufferError, TypeError):
        return False


def is_preferred(value: object) -> bool:
    """NumPy reads the rest, since some host arrays have types that their own DLPack refuses."""
    return hasattr(value, "__dlpack__") and (not hasattr(value, "__array__") or _is_pytorch(value) or is_on_gpu(value))


def _pytorch_is_on(stream: int, value: Any) -> bool:
    """PyTorch's own way to find this out, inside `__dlpack__`, costs more than all the rest of a call."""
    current_stream = getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None)
    return current_stream is not None and (current_stream(value.get_device()) or DEFAULT_STREAM) == stream


def capsule(value: Any, stream: int | None, max_version: tuple[int, int] | None = _VERSION) -> object:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    if _is_pytorch(value) and value.is_cuda and value.get_device() != sys.modules["torch"].cuda.current_device():
        # PyTorch lends only from its current GPU.
        with sys.modules["torch"].cuda.device(value.get_device()):
            return capsule(value, stream, max_version)
    try:
        return value.__dlpack__(stream=stream, max_version=max_version)
    except TypeError:  # It is older than DLPack 1.0.
        return value.__dlpack__(stream=stream)
    except RuntimeError:
        if stream != DEFAULT_STREAM or _is_pytorch(value):
            raise
        # TensorFlow takes no stream but None. That too means the default one in DLPack, but not to PyTorch.
        return capsule(value, None, max_version)


def _stream_to_ask_for(value: object, stream: int | None) -> int | None:
    if not is_on_gpu(value):
        return None
    stream = stream or DEFAULT_STREAM
    return NO_ORDERING if _is_pytorch(value) and _pytorch_is_on(stream, value) else stream


def follow(producer: object, stream: int | None = None) -> None:
    """Puts Steppe's next work after an enqueued run, or after what a GPU tensor's library has on its current stream.

    `stream` is the caller's, if that work is enqueued there.
    """
    if type(producer) is RunHandle:
        if producer._stream != stream:
            producer.wait()
    elif (asked := _stream_to_ask_for(producer, stream)) not in (None, NO_ORDERING):
        capsule(producer, asked)


def _ordered_capsule(value: Any, stream: int | None) -> object:
    if _is_pytorch(value) and value.is_neg():
        raise BufferError("its memory holds the opposite sign; call resolve_neg() on it")
    stream = _stream_to_ask_for(value, stream)
    # PyTorch's plain function takes a fraction of its method's time, but a subclass may have no memory of its own.
    if stream == NO_ORDERING and type(value) is sys.modules["torch"].Tensor:
        return sys.modules["torch"].utils.dlpack.to_dlpack(value)
    return capsule(value, stream)


def borrow(
    value: object, name: str | None = None, stream: int | None = None
) -> tuple[_native.Tensor, bool, _Layout | None]:
    """The memory of a tensor or a capsule, whether it may be written, and its layout unless that is dense.

    `name` is that of the input which the value feeds, if it feeds one. `stream` is as for `follow`.
    """
    try:
        return _native.take_capsule(_ordered_capsule(value, stream) if hasattr(value, "__dlpack__") else value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        subject = "the value" if name is None else f"input {_native.quote(name)}"
        raise errors.InvalidArgument(
            f"{subject}, of type {type(value).__name__}, cannot be read through DLPack: {error}"
        ) from error


def to_tensor(value: Any, name: str | None, stream: int | None = None) -> _native.Tensor:
    """The value's own memory if that is dense and row-major, and otherwise a copy."""
    if _is_pytorch(value) and value.layout is sys.modules["torch"].strided:
        # A negated view says so in a flag that DLPack lacks.
        value = value.resolve_neg().contiguous()
    tensor, _, layout = borrow(value, name, stream)
    if layout is not None and tensor.device.is_cuda and type(value).__module__.partition(".")[0] == "cupy":
        tensor, _, layout = borrow(value.copy(order="C"), name, stream)
    if layout is None:
        return tensor
    if stream is not None and tensor.device.is_cuda:
        raise errors.InvalidArgument(
            f"input {_native.quote(name or '')} has strides of {layout[3]} bytes, but must be contiguous and aligned "
            "for a run on your stream"
        )
    dtype, shape, offset, strides = layout
    memory = cast("memoryview", tensor.copy_to(_native.Device.cpu()) if tensor.device.is_cuda else tensor)
    elements = np.ndarray(shape, f"u{_dtypes.size_of(dtype)}", memory, offset, strides)
    return _native.Tensor.borrow_array(np.array(elements, order="C"), dtype)
