"""Element types. The native module knows each by NumPy's name for it."""

from __future__ import annotations

import functools
import importlib
from typing import Any

import numpy as np
import numpy.typing as npt

from . import errors

# By their numbers in ONNX's TensorProto.DataType.
_NAMES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    16: "bfloat16",
}
_ONNX_SPELLINGS = {"float32": "float", "float64": "double"}


@functools.cache
def name_of(dtype: np.dtype[Any]) -> str | None:
    """None for a type that Steppe lacks. Cached, since NumPy takes microseconds to spell a name."""
    return dtype.name if dtype.name in _NAMES.values() else None


@functools.cache
def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        dtype: np.dtype[Any] = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise errors.NotImplemented("NumPy has no bfloat16 of its own; install ml_dtypes") from None
    return dtype


def size_of(name: str) -> int:
    return 2 if name == "bfloat16" else np.dtype(name).itemsize


def onnx_type(name: str | None) -> str:
    """The type as ONNX spells it, such as "tensor(float)"."""
    return f"tensor({_ONNX_SPELLINGS.get(name, name)})" if name else "undefined"


def onnx_number(name: str) -> int:
    return next(number for number, known in _NAMES.items() if known == name)


def parse(element_type: npt.DTypeLike | int | None) -> str:
    """The name of a type that a caller gave as a NumPy type or as ONNX's number."""
    name = None
    if isinstance(element_type, int):
        name = _NAMES.get(element_type)
    elif element_type is not None:
        try:
            dtype = np.dtype(element_type)
            name = name_of(dtype) if dtype.isnative else None
        except TypeError:
            pass
    if name is None:
        raise errors.InvalidArgument(
            f"element_type is {element_type!r}, but must be a numeric NumPy type or its number in onnx.TensorProto"
        )
    return name
