"""How Python finds the stand-in `onnxruntime` package in `_path/`, and the tools of an installed ONNX Runtime."""

from __future__ import annotations

import importlib.machinery
import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator, MutableSequence
from pathlib import Path
from typing import Any

from ._stand_in import VERSION

FOLDER = Path(__file__).resolve().with_name("_path")

_DISTRIBUTIONS = ("onnxruntime", "onnxruntime-gpu")
_TOOLS = {f"onnxruntime.{name}" for name in ("backend", "datasets", "quantization", "tools", "transformers")}


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, name: str) -> None:
        self._metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {VERSION}\n"

    def read_text(self, filename: str) -> str | None:
        return self._metadata if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return FOLDER.joinpath(path)


class _DistributionFinder(importlib.metadata.DistributionFinder):
    """Answers programs that ask whether ONNX Runtime is installed. Some would install it otherwise."""

    def find_spec(self, *arguments: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        name = (getattr(context, "name", None) or "").lower().replace("_", "-")
        if name in _DISTRIBUTIONS:
            yield _Distribution(name)


class _MissingToolFinder:
    """Comes after the other finders, and says what to install for a tool that they did not find."""

    def find_spec(self, name: str, *arguments: object) -> None:
        if name in _TOOLS:
            raise ModuleNotFoundError(
                f"No module named {name!r}: onnxruntime is Steppe here, which takes such tools from an installed "
                "ONNX Runtime. Run `pip install onnxruntime`; Steppe will still run the models",
                name=name,
            )


def _installed_folder() -> str | None:
    for entry in sys.path:
        spec = importlib.machinery.PathFinder.find_spec("onnxruntime", [entry])
        for folder in (spec and spec.submodule_search_locations) or ():
            # The path may hold stand-ins of several copies of Steppe.
            if Path(folder, "capi").is_dir() and Path(folder).parent.name != FOLDER.name:
                return folder
    return None


def complete(package_path: MutableSequence[str]) -> None:
    """Gives the package its metadata, and the tools of an installed ONNX Runtime, whose own `__init__` never runs."""
    sys.meta_path.insert(0, _DistributionFinder())
    sys.meta_path.append(_MissingToolFinder())
    if installed := _installed_folder():
        # It goes first, since onnxruntime-genai looks there for ONNX Runtime's C library.
        package_path.insert(0, installed)


def load() -> None:
    """Makes `import onnxruntime` give Steppe in this process, whatever the path holds or has been imported."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "onnxruntime"]:
        del sys.modules[name]
    spec = importlib.machinery.PathFinder.find_spec("onnxruntime", [str(FOLDER)])
    if spec is None or spec.loader is None:
        raise ImportError(f"Steppe's installation is incomplete: {FOLDER} has no package onnxruntime")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
