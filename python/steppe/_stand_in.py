"""Steppe under the name `onnxruntime`, for programs that cannot be edited."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

import steppe

from . import _native, _providers, errors

# The release whose interface Steppe follows. Programs compare it, some by splitting it into integers.
VERSION = "1.23.0"

# Settings travel in the environment, so that child processes have them too.
DEVICE = "STEPPE_ONNXRUNTIME_DEVICE"
PRECISION = "STEPPE_ONNXRUNTIME_PRECISION"
QUIET = "STEPPE_ONNXRUNTIME_QUIET"
PROFILE = "STEPPE_ONNXRUNTIME_PROFILE"

# With four bytes to a character, a profile's name still fits in 255.
_LONGEST_STEM = 50


def _overridden(
    providers: _providers.Providers | None, provider_options: Sequence[_providers.Options] | None
) -> _providers.Providers:
    """The program's choice, less what the user's settings replace."""
    pairs = _providers.with_options(providers, provider_options)
    replaced = ("precision", "use_tf32") if os.environ.get(PRECISION) else ()
    chosen = [(name, {key: options[key] for key in options if key not in replaced}) for name, options in pairs]
    if not os.environ.get(DEVICE):
        return chosen
    kind, _, index = os.environ[DEVICE].partition(":")
    name = _providers.CUDA if _providers.parse_device(kind, index or 0).is_cuda else _providers.CPU
    return [(name, dict(chosen).get(name, {}) | ({"device_id": index} if index else {}))]


class InferenceSession(steppe.InferenceSession):
    """Takes the user's device and precision over the program's, and says where the model runs."""

    def __init__(self, path_or_bytes: Any, *arguments: Any, **keywords: Any) -> None:
        is_path = isinstance(path_or_bytes, (str, os.PathLike))
        self._label = _native.quote(Path(os.fsdecode(path_or_bytes)).name) if is_path else "a model in memory"
        self._stem = Path(os.fsdecode(path_or_bytes)).stem[:_LONGEST_STEM] if is_path else "model"
        self._announces_profiles = not os.environ.get(QUIET)
        if os.environ.get(PRECISION):
            keywords["precision"] = os.environ[PRECISION]
        super().__init__(path_or_bytes, *arguments, **keywords)

    def get_providers(self) -> list[str]:
        return list(self.get_provider_options())

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """A program that asked for the CPU is told so, even if the user has moved the model to a GPU.

        Optimum, for one, would otherwise bind the addresses of the program's host tensors as the GPU's.
        """
        return {_providers.CPU: {}} if self._was_moved_to_gpu else super().get_provider_options()

    def _profile_prefix(self) -> str | None:
        folder = os.environ.get(PROFILE)
        return os.path.join(folder, self._stem) if folder else super()._profile_prefix()

    def _open(
        self, providers: _providers.Providers | None, provider_options: Sequence[_providers.Options] | None
    ) -> None:
        super()._open(_overridden(providers, provider_options), None)
        session = self._session
        asked = [name for name, _ in _providers.with_options(providers, provider_options)]
        first = next((name for name in asked if name in (_providers.CUDA, _providers.CPU)), None)
        self._was_moved_to_gpu = session.device.is_cuda and first == _providers.CPU
        if not os.environ.get(QUIET):
            line = f"steppe: {self._label} runs on {session.device}"
            if session.device.is_cuda:
                line += f", in {session.precision}"
            elif not os.environ.get(DEVICE):
                problem = _native.gpu_problem()
                line += (
                    f"; no GPU is usable: {problem}" if problem else ", as the program asks; --device cuda overrides it"
                )
            print(line, file=sys.stderr)


def missing_name(name: str) -> NoReturn:
    raise AttributeError(f"onnxruntime is Steppe here, and it has no {name!r}")


def public_names() -> dict[str, object]:
    """The contents of `onnxruntime`."""
    return {name: getattr(steppe, name) for name in steppe.__all__} | {
        "__version__": VERSION,
        "InferenceSession": InferenceSession,
        "get_version_string": lambda: VERSION,
        "get_build_info": lambda: f"Steppe {steppe.__version__}",
    }


def internal_names() -> dict[str, object]:
    """The contents of the modules in `onnxruntime.capi`."""
    return public_names() | {name: value for name, value in vars(errors).items() if isinstance(value, type)}
