"""Options of a session and of a run.

Those that only tune ONNX Runtime's machinery are kept and have no effect. Those that would change results are refused.
"""

from __future__ import annotations

import enum
import os
import re
import warnings
from dataclasses import dataclass, field
from typing import NoReturn

from . import _native, errors
from ._value import OrtValue

# Entries that change what a session computes or writes, unless they have this value. ONNX Runtime ignores a key that it
# does not know, so programs set keys freely and the rest must pass.
_NEUTRAL_ENTRIES = {
    "ep.context_enable": "0",
    "mlas.enable_gemm_fastmath_arm64_bfloat16": "0",
    "optimization.enable_cast_chain_elimination": "0",
    "optimization.enable_gelu_approximation": "0",
    "session.enable_quant_qdq_cleanup": "0",
    "session.load_model_format": "ONNX",
    "session.set_denormal_as_zero": "0",
}


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


def _refuse(what: str, advice: str) -> NoReturn:
    raise errors.NotImplemented(f"Steppe lacks {what}, and ignoring it would change the results. {advice}")


class _Options:
    _entries: dict[str, str]

    def __setattr__(self, name: str, value: object) -> None:
        # A mistyped option would otherwise do nothing, silently.
        if not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(f"{type(self).__name__} has no option {name!r}")
        super().__setattr__(name, value)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise errors.InvalidArgument(f"{type(self).__name__} has no entry {key!r}")
        return self._entries[key]


@dataclass
class SessionOptions(_Options):
    intra_op_num_threads: int = 0
    """Threads for the CPU back end; 0 or -1 means one for each core."""
    cache_dir: str | os.PathLike[str] | None = None
    """Where compiled kernels are kept, instead of $STEPPE_CACHE_DIR or the user's cache folder."""

    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    """Records the session's runs, for `InferenceSession.end_profiling`."""
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)
    _initializers: dict[str, OrtValue] = field(default_factory=dict, init=False, repr=False)

    def __hash__(self) -> int:
        # Equal options must hash alike, and any field may change while they are a key.
        return hash(SessionOptions)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_free_dimension_override_by_name(self, name: str, extent: int) -> None:
        """Has no effect: one plan serves every extent."""

    def add_free_dimension_override_by_denotation(self, denotation: str, extent: int) -> None:
        """Has no effect: one plan serves every extent."""

    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Replaces the model's weight of that name, if it has one. Each session copies the value as it loads."""
        if not isinstance(value, OrtValue):
            raise errors.InvalidArgument(f"the value has type {type(value).__name__}, but must be a steppe.OrtValue")
        if name in self._initializers:
            raise errors.InvalidArgument(f"the initializer {_native.quote(name)} has been added already")
        self._initializers[name] = value

    def add_external_initializers(self, names: object, values: object) -> NoReturn:
        _refuse("add_external_initializers", "Keep the weights in files beside the model.")

    def add_external_initializers_from_files_in_memory(self, *files: object) -> NoReturn:
        _refuse("add_external_initializers_from_files_in_memory", "Keep the weights in files beside the model.")

    def register_custom_ops_library(self, path: object) -> NoReturn:
        _refuse("register_custom_ops_library", "Export the model with standard operators.")


@dataclass
class RunOptions(_Options):
    terminate: bool = False
    """While it is set, a run that is given these options fails before it starts."""

    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def __hash__(self) -> int:
        return hash(RunOptions)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entry(key)

    def add_active_adapter(self, adapter: object) -> NoReturn:
        _refuse("add_active_adapter", "Feed the adapter's weights as inputs.")


def _run_entry(options: RunOptions, key: str) -> str:
    if isinstance(options, RunOptions):
        return options._entries.get(key, "")
    try:
        return options.get_run_config_entry(key)
    except (AttributeError, RuntimeError):  # ONNX Runtime's own RunOptions serve too.
        return ""


def skips_wait(options: RunOptions) -> bool:
    """Whether a run on `user_compute_stream` is to return before its end."""
    return _run_entry(options, "disable_synchronize_execution_providers") == "1"


def shrinks_arena(options: RunOptions, device: str) -> bool:
    """Whether ONNX Runtime's arena shrinkage option lists the device, which is "cpu" or "cuda:N"."""
    key = "memory.enable_memory_arena_shrinkage"
    listed = _run_entry(options, key)
    if not listed:
        return False
    devices = set()
    for entry in filter(None, listed.split(";")):
        match = re.fullmatch(r"(cpu|gpu)(?::([0-9]{1,9}))?", entry)
        if match is None:
            raise errors.InvalidArgument(f"{key} is {listed!r}, but must list devices as in 'cpu:0;gpu:0'")
        devices.add("cpu" if match[1] == "cpu" else f"cuda:{int(match[2] or 0)}")
    return device in devices


def _config_entry(options: SessionOptions, key: str, default: str) -> str:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return default


def data_folder(options: SessionOptions) -> str:
    """Where the model's external data is, or "" for the model's own folder."""
    return _config_entry(options, "session.model_external_initializers_file_folder_path", "")


def allows_cpu_fallback(options: SessionOptions) -> bool:
    return _config_entry(options, "session.disable_cpu_ep_fallback", "0") != "1"


def with_initializers(model: _native.Model, options: SessionOptions) -> _native.Model:
    # ONNX Runtime's own options do not show theirs.
    values: dict[str, OrtValue] = getattr(options, "_initializers", {})
    if not values:
        return model
    return _native.replace_initializers(model, {name: value._ready() for name, value in values.items()})


def review(options: SessionOptions, keywords: dict[str, object]) -> None:
    """Refuses what would change results, and warns of files that will not appear. ONNX Runtime's options serve too."""
    for keyword in keywords.keys() - {"disabled_optimizers", "enable_fallback", "read_config_from_model"}:
        raise errors.InvalidArgument(f"InferenceSession has no argument {keyword!r}")
    if keywords.get("read_config_from_model") not in (None, 0, "0"):
        _refuse("read_config_from_model", "Set the options in the program.")
    for key, neutral in _NEUTRAL_ENTRIES.items():
        value = _config_entry(options, key, neutral)
        if value != neutral:
            _refuse(f"the session entry {key}={value!r}", "Remove the entry.")
    if options.optimized_model_filepath:
        warnings.warn("optimized_model_filepath writes no file in Steppe; it caches its kernels instead", stacklevel=3)
