"""Steppe as an execution provider of ONNX Runtime itself, version 1.23 or later."""

from __future__ import annotations

import os
import threading
from pathlib import Path
from typing import Any

from . import _native, errors
from ._providers import as_text

PROVIDER = "SteppeExecutionProvider"
CUDA_PROVIDER = "SteppeCudaExecutionProvider"

_registering = threading.Lock()


def library_path() -> str:
    """The plugin's file, for `register_execution_provider_library` in any of ONNX Runtime's languages."""
    path = Path(__file__).with_name("steppe_ort_plugin.dll" if os.name == "nt" else "libsteppe_ort_plugin.so")
    if not path.exists():
        raise errors.NoSuchFile(
            "this Steppe was built without the plugin for ONNX Runtime. Install it again with $ORT_HEADERS naming the "
            "folder of onnxruntime_ep_c_api.h"
        )
    return str(path)


def _listing_of_gpu(listings: list[Any], device: object) -> Any:
    by_name = {f"cuda:{listing.ep_metadata['device_id']}": listing for listing in listings}
    if device is None:
        return listings[0]
    name = "cuda:0" if device == "cuda" else device
    if name not in by_name:
        raise errors.InvalidArgument(f"device is {device!r}, but gpu_tensors needs one of {', '.join(by_name)}")
    return by_name[name]


def session_options(options: Any = None, *, gpu_tensors: bool = False, **provider_options: object) -> Any:
    """Adds Steppe to ONNX Runtime's `SessionOptions`, or to new ones, and returns them.

    The options are `device`, `precision`, `keep_fp32`, `cache_dir`, `gpu_mem_limit` and `threads`.
    With `gpu_tensors`, ONNX Runtime keeps tensors on the GPU, and `user_compute_stream` is an option too.
    Give the session no `providers` beside them.
    """
    import onnxruntime

    if not hasattr(onnxruntime, "get_ep_devices") or int(onnxruntime.__version__.split(".")[1]) < 23:
        raise errors.NotImplemented("the plugin needs ONNX Runtime itself, in version 1.23 or later")
    name = CUDA_PROVIDER if gpu_tensors else PROVIDER
    if gpu_tensors and (problem := _native.gpu_problem()):
        raise errors.InvalidArgument(f"gpu_tensors needs a GPU, but none is usable: {problem}")
    with _registering:
        if all(device.ep_name != name for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(name, library_path())
    listings = [device for device in onnxruntime.get_ep_devices() if device.ep_name == name]
    listing = _listing_of_gpu(listings, provider_options.get("device")) if gpu_tensors else listings[0]
    options = onnxruntime.SessionOptions() if options is None else options
    options.add_provider_for_devices([listing], {key: as_text(value) for key, value in provider_options.items()})
    return options


if __name__ == "__main__":
    print(library_path())
