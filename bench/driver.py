"""The CUDA driver, called directly, so that what it costs and holds is measured apart from any engine."""

import ctypes
import os


def call(function: str, *arguments: object) -> None:
    """Calls the driver that Steppe itself would load."""
    library = ctypes.CDLL(os.environ.get("STEPPE_CUDA_DRIVER") or "libcuda.so.1")
    if status := getattr(library, function)(*arguments):
        raise OSError(f"{function} failed with CUDA error {status}")


def card() -> str:
    """The first GPU's name."""
    name = ctypes.create_string_buffer(256)
    call("cuInit", 0)
    call("cuDeviceGetName", name, len(name), 0)
    return name.value.decode()


def cuda_version() -> str:
    version = ctypes.c_int()
    call("cuDriverGetVersion", ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


class Driver:
    """Starts the driver, and makes the first GPU's primary context current on this thread."""

    def __init__(self) -> None:
        context = ctypes.c_void_p()
        call("cuInit", 0)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
        call("cuCtxSetCurrent", context)

    def used_bytes(self) -> int:
        """The memory in use on the whole GPU, by any process."""
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value
