"""Opening a model, and what it declares."""

from __future__ import annotations

import importlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, Union, cast

from . import _dtypes, _native, errors

ModelSource = Union[str, os.PathLike[str], bytes, bytearray, memoryview]


class Serializable(Protocol):
    """An `onnx.ModelProto` or an `onnx.FunctionProto`."""

    def SerializeToString(self) -> bytes: ...


Functions = Union[ModelSource, Serializable, Iterable[Union[ModelSource, Serializable]]]
"""ONNX functions that define a user's own operators: a `FunctionProto`, a model that holds some, or a list of those."""
NodeNames = Union[str, Iterable[str]]
"""A name, several with commas between, or a list of those. `*` stands for any text."""


@dataclass(frozen=True)
class NodeArg:
    """An input or output as the file declares it."""

    name: str
    type: str
    """Such as "tensor(float)"."""
    shape: list[int | str | None]
    """An extent, a name or None for each axis. Empty for a scalar, and when the file gives no rank."""

    def __hash__(self) -> int:
        return hash((self.name, self.type))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
    graph_description: str = ""


def _path_to_read(path: str | os.PathLike[str]) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise errors.NoSuchFile(f"cannot read {_native.quote(os.fsdecode(encoded))}: no path holds a null character")
    return encoded


def open_model(source: ModelSource, data_folder: str = "") -> _native.Model:
    if isinstance(source, (bytes, bytearray, memoryview)):
        return _native.Model.from_bytes(bytes(source), _path_to_read(data_folder))
    if not isinstance(source, (str, os.PathLike)):
        raise errors.InvalidArgument(
            f"the model has type {type(source).__name__}, but must be a path or the bytes of an ONNX file"
        )
    return _native.Model.open(_path_to_read(source), _path_to_read(data_folder))


def _function_library(source: object) -> _native.Model:
    if isinstance(source, (str, os.PathLike, bytes, bytearray, memoryview)):
        return open_model(source)
    if not hasattr(source, "SerializeToString"):
        raise errors.InvalidArgument(
            f"functions holds a {type(source).__name__}, but must hold paths, bytes, ModelProtos or FunctionProtos"
        )
    if hasattr(source, "functions"):
        return open_model(source.SerializeToString())
    # Whoever has a FunctionProto has the onnx package.
    onnx = importlib.import_module("onnx")
    return open_model(onnx.ModelProto(graph=onnx.GraphProto(name="functions"), functions=[source]).SerializeToString())


def with_functions(model: _native.Model, functions: Functions | None) -> _native.Model:
    if functions is None:
        return model
    is_list = isinstance(functions, Iterable) and not isinstance(functions, (str, bytes, bytearray, memoryview))
    for source in cast("Iterable[object]", functions) if is_list else [functions]:
        model = model.with_functions(_function_library(source))
    return model


def node_args(values: list[tuple[str, str | None, list[int | str | None] | None]]) -> list[NodeArg]:
    return [NodeArg(name, _dtypes.onnx_type(dtype), shape or []) for name, dtype, shape in values]


def node_names(names: object, option: str) -> list[str]:
    if names is None or isinstance(names, str):
        return [names] if names else []
    if not isinstance(names, Iterable):
        raise errors.InvalidArgument(f"{option} is {names!r}, but must be a node's name or a list of names")
    return list(names)


def input_shapes(shapes: Mapping[str, Sequence[int]] | None) -> dict[str, list[int]]:
    return {name: [operator.index(extent) for extent in shape] for name, shape in (shapes or {}).items()}
