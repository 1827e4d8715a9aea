"""Between NumPy arrays and native tensors, with no copy where the memory already suits."""

from __future__ import annotations

from typing import Any, Protocol, Union, cast

import numpy as np
import numpy.typing as npt

from . import _dlpack, _dtypes, _native, errors

Array = npt.NDArray[Any]


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[int, int]: ...


TensorLike = Union[npt.ArrayLike, SupportsDLPack]


def _subject(name: str | None) -> str:
    return "the array" if name is None else f"input {_native.quote(name)}"


def _from_python(value: object, name: str | None, declared: str | None) -> Array:
    """Python's numbers have no width, so they take the input's own type where that keeps their meaning."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise errors.InvalidArgument(f"{_subject(name)} is no rectangular array of numbers: {error}") from None
    is_untyped = isinstance(value, (list, tuple, int, float)) and not isinstance(value, np.generic)
    if not is_untyped or declared is None or array.dtype.kind not in "biuf":
        return array
    needed = _dtypes.numpy_type(declared)
    if array.size == 0 or "float" in declared:
        return array.astype(needed)
    if array.dtype.kind == "f" or declared == "bool":
        return array
    limits = np.iinfo(needed)
    for extreme in (int(array.min()), int(array.max())):
        if not limits.min <= extreme <= limits.max:
            raise errors.InvalidArgument(f"{_subject(name)} holds {extreme}, which does not fit in {declared}")
    return array.astype(needed)


def to_tensor(
    value: object, name: str | None = None, declared: str | None = None, stream: int | None = None
) -> _native.Tensor:
    """`name` and `declared` are the name and the element type of the input that the value feeds, if it feeds one.

    `stream` is that of the enqueued run that reads it.
    """
    if isinstance(value, np.ndarray):
        array = value
    elif _dlpack.is_preferred(value):
        return _dlpack.to_tensor(value, name, stream)
    else:
        array = _from_python(value, name, declared)
    dtype = _dtypes.name_of(array.dtype)
    if dtype is None:
        found = f"a {type(value).__name__} of" if array is not value and array.ndim == 0 else "an array of"
        raise errors.InvalidArgument(
            f"{_subject(name)} is {found} type {array.dtype.name}, but must be {declared or 'numeric or boolean'}"
        )
    # Kernels count on a bool being 0 or 1, while NumPy takes any other byte for true as well.
    if dtype == "bool" and array.view(np.uint8).max(initial=0) > 1:
        array = np.asarray(array.view(np.uint8) != 0)
    flags = array.flags
    if not (flags.c_contiguous and flags.aligned and array.dtype.isnative):
        array = np.array(array, dtype=_dtypes.numpy_type(dtype), order="C")
    return _native.Tensor.borrow_array(array, dtype)


def to_array(tensor: _native.Tensor) -> Array:
    """A writable array over a host tensor's memory, which it keeps alive."""
    return np.ndarray(tensor.shape, _dtypes.numpy_type(tensor.dtype), cast("memoryview", tensor))
