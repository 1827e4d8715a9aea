"""Steppe runs ONNX models on NVIDIA GPUs, and on the CPU, through the names of ONNX Runtime's Python interface."""

from . import _native, errors
from ._binding import IOBinding, SessionIOBinding
from ._compatibility import (
    disable_telemetry_events,
    enable_telemetry_events,
    preload_dlls,
    set_default_logger_severity,
    set_default_logger_verbosity,
    set_seed,
)
from ._devices import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
    create_and_register_allocator,
)
from ._explain import explain
from ._model import ModelMetadata, NodeArg
from ._model_tools import check, compile_kernels, extract, profile, write_shapes
from ._native import show_progress
from ._options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from ._providers import get_all_providers, get_available_providers, get_device
from ._reports import Diff, Profile, diff, load_profile
from ._session import InferenceSession
from ._streams import RunHandle
from ._value import OrtValue, OrtValueVector
from .errors import SteppeError

__version__: str = _native.version()

__all__ = [
    "Diff",
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "Profile",
    "RunHandle",
    "RunOptions",
    "SessionOptions",
    "SteppeError",
    "__version__",
    "check",
    "compile_kernels",
    "diff",
    "errors",
    "explain",
    "extract",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "load_profile",
    "profile",
    "show_progress",
    "write_shapes",
]
# Only programs written for ONNX Runtime need these.
__all__ += [
    "ExecutionOrder",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceVendorId",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValueVector",
    "SessionIOBinding",
    "create_and_register_allocator",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_seed",
]
