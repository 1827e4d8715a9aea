"""ONNX Runtime's execution providers, read as a choice of one device and a precision."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Union

from . import _native, errors
from ._model import node_names

CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"

Options = Mapping[str, object]
Providers = Sequence[Union[str, tuple[str, Options]]]

# These tune machinery that Steppe does not have, and change no result.
_TUNING_OPTIONS = {
    "arena_extend_strategy",
    "cudnn_conv1d_pad_to_nc1d",
    "cudnn_conv_algo_search",
    "cudnn_conv_use_max_workspace",
    "do_copy_in_default_stream",
    "enable_cuda_graph",
    "enable_skip_layer_norm_strict_mode",
    "fuse_conv_bias",
    "has_user_compute_stream",
    "prefer_nhwc",
    "sdpa_kernel",
    "tunable_op_enable",
    "tunable_op_max_tuning_duration_ms",
    "tunable_op_tuning_enable",
    "use_arena",
    "use_ep_level_unified_stream",
}
_OPTIONS = {"device_id", "precision", "keep_fp32", "use_tf32", "gpu_mem_limit", "user_compute_stream"}
_USE_TF32 = {"0": "fp32", "false": "fp32", "1": "tf32", "true": "tf32"}
_MOST_DEVICES = 2**31


@dataclass(frozen=True)
class Choice:
    device: _native.Device | None = None  # None leaves the choice to the session.
    precision: str | None = None
    gpu_mem_limit: int = 0
    keep_fp32: tuple[str, ...] = ()
    given: dict[str, str] = field(default_factory=dict)  # The provider's options, as text that `choose` takes back.
    stream: int | None = None


def get_all_providers() -> list[str]:
    """The providers that Steppe has, usable on this machine or not."""
    return [CUDA, CPU]


def get_available_providers() -> list[str]:
    """The providers that are usable on this machine, best first."""
    return [CPU] if _native.gpu_problem() else [CUDA, CPU]


def get_device() -> str:
    """Returns "GPU" when one is usable, and "CPU" otherwise."""
    return "CPU" if _native.gpu_problem() else "GPU"


def parse_device(device_type: str, device_id: object) -> _native.Device:
    if device_type == "cpu":
        return _native.Device.cpu()
    if device_type not in ("cuda", "gpu"):
        raise errors.InvalidArgument(f"device_type is {device_type!r}, but must be 'cpu' or 'cuda'")
    try:
        index = int(device_id) if isinstance(device_id, str) else operator.index(device_id)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        index = -1
    if not 0 <= index < _MOST_DEVICES:
        raise errors.InvalidArgument(f"device_id is {device_id!r}, but must be a GPU's number, from 0")
    return _native.Device.cuda(index)


def with_options(providers: Providers | None, provider_options: Sequence[Options] | None) -> list[tuple[str, Options]]:
    providers = [providers] if isinstance(providers, str) else providers or []
    if isinstance(provider_options, Mapping):
        raise errors.InvalidArgument("provider_options is a dict, but must be a list with a dict for each provider")
    if provider_options and len(provider_options) != len(providers):
        raise errors.InvalidArgument(
            f"provider_options has {len(provider_options)} entries, but providers has {len(providers)}"
        )
    pairs: list[tuple[str, Options]] = []
    for index, provider in enumerate(providers):
        pair: object = (provider, {}) if isinstance(provider, str) else provider
        name, own = pair if isinstance(pair, Sequence) and len(pair) == 2 else (None, None)
        listed = (provider_options and provider_options[index]) or {}
        if not (isinstance(name, str) and isinstance(own, Mapping) and isinstance(listed, Mapping)):
            raise errors.InvalidArgument(
                f"provider {index} is {provider!r}, but must be a name or a pair of a name and a dict of options"
            )
        pairs.append((name, {**listed, **own}))
    return pairs


def _memory_limit(options: Options) -> int:
    """In bytes, with 0 for none. ONNX Runtime takes the number as text too."""
    if "gpu_mem_limit" not in options:
        return 0
    text = str(options["gpu_mem_limit"])
    if not (text.isdecimal() and 0 < int(text) < 2**64):
        raise errors.InvalidArgument(
            f"gpu_mem_limit is {options['gpu_mem_limit']!r}, but must be a positive whole number of bytes"
        )
    return int(text)


def _stream(options: Options) -> int | None:
    """ONNX Runtime takes the address as text too, and reports 0 for none."""
    given = options.get("user_compute_stream") or 0
    if not (str(given).isdecimal() and int(str(given)) < 2**64):
        raise errors.InvalidArgument(
            f"user_compute_stream is {given!r}, but must be a CUDA stream's address, in decimal"
        )
    return int(str(given)) or None


def _read_options(provider: str, options: Options) -> Choice:
    unknown = set(options) - _TUNING_OPTIONS - _OPTIONS
    if unknown:
        raise errors.InvalidArgument(
            f"{provider} has no option {', '.join(sorted(map(repr, unknown)))}; "
            "it takes 'device_id', 'precision' and 'keep_fp32'"
        )
    precision = options.get("precision")
    if precision is None and "use_tf32" in options:
        precision = _USE_TF32.get(str(options["use_tf32"]).lower())
        if precision is None:
            raise errors.InvalidArgument(f"use_tf32 is {options['use_tf32']!r}, but must be 0 or 1")
    device = parse_device("cuda" if provider == CUDA else "cpu", options.get("device_id", 0))
    kept = node_names(options.get("keep_fp32"), "keep_fp32")
    stream = _stream(options) if provider == CUDA else None
    given = {key: as_text(value) for key, value in options.items() if value is not None}
    return Choice(
        device, None if precision is None else str(precision), _memory_limit(options), tuple(kept), given, stream
    )


def choose(providers: Providers | None, provider_options: Sequence[Options] | None, may_fall_back: bool) -> Choice:
    """The first provider that Steppe has decides. If that is CUDA and no GPU is usable, a CPU provider after it does.

    After such a fallback the choice has no device, so that the session gives the reason for its own.
    """
    pairs = with_options(providers, provider_options)
    for index, (name, options) in enumerate(pairs):
        if name in (CUDA, CPU):
            for skipped, _ in pairs[:index]:
                warnings.warn(f"Steppe has no provider {skipped!r}; using {name}", stacklevel=4)
            choice = _read_options(name, options)
            fallback = next((later for provider, later in pairs[index:] if provider == CPU), None)
            if name == CUDA and fallback is not None and may_fall_back and _native.gpu_problem():
                return replace(_read_options(CPU, fallback), device=None)
            return choice
    if pairs:
        names = ", ".join(repr(name) for name, _ in pairs)
        raise errors.InvalidArgument(f"Steppe has no provider {names}; it has {CUDA!r} and {CPU!r}")
    return Choice() if may_fall_back or not _native.gpu_problem() else Choice(_native.Device.cuda(0))


def as_text(value: object) -> str:
    if isinstance(value, (list, tuple, set)):
        return ",".join(map(str, value))
    return str(int(value) if isinstance(value, bool) else value)
