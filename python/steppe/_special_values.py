"""Inputs and outputs that are not plain tensors: sequences, optionals, and tensors of narrow types such as int4.

The native session takes and gives only plain tensors. `ValueInfo` in steppe/model.h says which stand for these.
"""

from __future__ import annotations

import dataclasses
import enum
import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from . import _arrays, _dtypes, _native, errors
from ._model import NodeArg

# By their numbers in ONNX's TensorProto.DataType: ONNX's name, and that of ml_dtypes.
_NARROW_TYPES = {
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
    21: ("uint4", "uint4"),
    22: ("int4", "int4"),
    23: ("float4e2m1", "float4_e2m1fn"),
    24: ("float8e8m0", "float8_e8m0fnu"),
    25: ("uint2", "uint2"),
    26: ("int2", "int2"),
}


class _Container(enum.IntEnum):
    NONE = 0
    SEQUENCE = 1
    OPTIONAL = 2
    OPTIONAL_SEQUENCE = 3
    SHAPES = 4


_SPELLINGS = {
    _Container.SEQUENCE: "seq({})",
    _Container.OPTIONAL: "optional({})",
    _Container.OPTIONAL_SEQUENCE: "optional(seq({}))",
}
_Kinds = dict[str, tuple[_Container, int]]
_Run = Callable[[Sequence[str], Mapping[str, Any]], list[_arrays.Array]]


def _shapes_name(name: str) -> str:
    return f"{name}#shapes"


def _narrow_dtype(number: int) -> np.dtype[Any]:
    onnx_name, name = _NARROW_TYPES[number]
    try:
        dtype: np.dtype[Any] = np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise errors.NotImplemented(f"NumPy has no {onnx_name} of its own; install a recent ml_dtypes") from None
    return dtype


def _codes_of(value: object, name: str, number: int) -> _arrays.Array:
    array, needed = np.asarray(value), _NARROW_TYPES[number][1]
    if array.dtype.name not in (needed, "uint8"):
        raise errors.InvalidArgument(
            f"input {_native.quote(name)} has type {array.dtype.name}, but must be ml_dtypes.{needed} or uint8"
        )
    return array.view(np.uint8)


def _pack(value: object, name: str, container: _Container, dtype: str) -> tuple[_arrays.Array, _arrays.Array]:
    """The elements of all the items, and their shapes."""
    nothing = np.zeros(0, _dtypes.numpy_type(dtype))
    if value is None and container != _Container.SEQUENCE:
        return nothing, np.zeros((0, 0), np.int64)
    given = [value] if container == _Container.OPTIONAL else value
    if not isinstance(given, (list, tuple)):
        raise errors.InvalidArgument(
            f"input {_native.quote(name)} has type {type(value).__name__}, but must be a list of arrays"
        )
    tensors = [_arrays.to_tensor(item, name, dtype) for item in given]
    for tensor in tensors:
        if tensor.dtype != dtype or tensor.device.is_cuda:
            raise errors.InvalidArgument(
                f"input {_native.quote(name)} holds {tensor.dtype} on {tensor.device}, but must hold {dtype} on the CPU"
            )
    items = [_arrays.to_array(tensor) for tensor in tensors]
    shapes = np.ones((len(items), 1 + max((item.ndim for item in items), default=0)), np.int64)
    for row, item in zip(shapes, items, strict=True):
        row[: 1 + item.ndim] = [item.ndim, *item.shape]
    return np.concatenate([nothing, *(item.ravel() for item in items)]), shapes


def _unpack(elements: _arrays.Array, shapes: _arrays.Array, container: _Container) -> object:
    if shapes.shape[1] == 0:
        return None
    items, start = [], 0
    for rank, *extents in shapes.tolist():
        size = math.prod(extents[:rank])
        items.append(elements[start : start + size].reshape(extents[:rank]))
        start += size
    return items[0] if container == _Container.OPTIONAL else items


def _kinds(described: Mapping[str, tuple[int, int]]) -> _Kinds:
    return {name: (_Container(container), narrow) for name, (container, narrow) in described.items()}


def _as_declared(values: list[NodeArg], kinds: _Kinds) -> list[NodeArg]:
    declared = []
    for value in values:
        container, narrow = kinds.get(value.name, (_Container.NONE, 0))
        if narrow:
            declared.append(dataclasses.replace(value, type=f"tensor({_NARROW_TYPES[narrow][0]})"))
        elif container in _SPELLINGS:
            declared.append(NodeArg(value.name, _SPELLINGS[container].format(value.type), []))
        elif container == _Container.NONE:
            declared.append(value)
    return declared


class SpecialValues:
    """Those of one model. It is false if the model has none."""

    def __init__(self, model: _native.Model) -> None:
        self._inputs, self._outputs = _kinds(model.special_inputs()), _kinds(model.special_outputs())
        self._input_types = {name: dtype for name, dtype, _ in model.inputs()}
        self._output_names = [name for name, _, _ in model.outputs() if self._kind(name)[0] != _Container.SHAPES]

    def __bool__(self) -> bool:
        return bool(self._inputs or self._outputs)

    def declared_inputs(self, values: list[NodeArg]) -> list[NodeArg]:
        return _as_declared(values, self._inputs)

    def declared_outputs(self, values: list[NodeArg]) -> list[NodeArg]:
        return _as_declared(values, self._outputs)

    def plain_feed(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        """As in ONNX Runtime, an optional that is left out is empty."""
        plain = dict(feed)
        for name, (container, narrow) in self._inputs.items():
            if narrow and feed.get(name) is not None:
                plain[name] = _codes_of(feed[name], name, narrow)
            elif container in _SPELLINGS and (name in feed or container != _Container.SEQUENCE):
                dtype = self._input_types[name] or "float32"
                plain[name], plain[_shapes_name(name)] = _pack(feed.get(name), name, container, dtype)
        return plain

    def run(self, run_plain: _Run, output_names: Sequence[str] | None, feed: Mapping[str, Any]) -> list[Any]:
        names = list(output_names or self._output_names)
        containers = [name for name in names if self._kind(name)[0] in _SPELLINGS]
        arrays = run_plain(names + [_shapes_name(name) for name in containers], self.plain_feed(feed))
        shapes = dict(zip(containers, arrays[len(names) :], strict=True))
        results: list[Any] = []
        for name, array in zip(names, arrays, strict=False):
            container, narrow = self._kind(name)
            if name in shapes:
                results.append(_unpack(array, shapes[name], container))
            else:
                results.append(array.view(_narrow_dtype(narrow)) if narrow else array)
        return results

    def _kind(self, output: str) -> tuple[_Container, int]:
        return self._outputs.get(output, (_Container.NONE, 0))
