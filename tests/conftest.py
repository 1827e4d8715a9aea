"""Fixtures for every test.

pytest puts this folder on `sys.path`. Its subfolders have no `__init__.py`, which would make `onnx/` and `bench/` hide
the real packages. So each test file needs a name that no other folder uses.
"""

import ctypes
import os
import sys
from pathlib import Path

import pytest

BUILD = Path(os.environ.get("STEPPE_BUILD") or Path(__file__).resolve().parents[1] / "build")
ON_WINDOWS = sys.platform == "win32"
EMULATOR = BUILD / "tests" / ("libsteppe_host_gpu.dll" if ON_WINDOWS else "libsteppe_host_gpu.so")


def _has_real_gpu():
    try:
        return ctypes.CDLL("nvcuda.dll" if ON_WINDOWS else "libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


# The kernel cache outlives a run of the tests, so the next one compiles little, and it is not the user's own.
os.environ.setdefault("STEPPE_CACHE_DIR", str(BUILD / "test-kernel-cache"))

# The CPU back end traps an index that wraps, as the emulated GPU always does.
os.environ.setdefault("STEPPE_TRAP_WRAPS", "1")

# Several workers share the cores, so a thread that spins while it waits takes time from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Without a GPU, or when asked to, "cuda" runs on the host: see host_gpu/README.md.
if "STEPPE_HOST_GPU" in os.environ or not _has_real_gpu():
    os.environ.setdefault("STEPPE_HOST_GPU", "sm_90,sm_89,sm_75")
    os.environ["STEPPE_CUDA_DRIVER"] = os.environ["STEPPE_NVRTC"] = str(EMULATOR)

EMULATED_CHIPS = os.environ["STEPPE_HOST_GPU"].split(",") if "STEPPE_HOST_GPU" in os.environ else []

collect_ignore = [] if ON_WINDOWS else ["windows"]

pytest.register_assert_rewrite("support")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: too much work for an emulated GPU")
    config.addinivalue_line("markers", "posix(what): needs something that Windows or Wine lacks")


def uses_gpu(item):
    chosen = item.callspec.params if hasattr(item, "callspec") else {}
    return chosen.get("device") == "cuda" or "gpu" in chosen


def pytest_runtest_setup(item):
    import support

    if ON_WINDOWS and (posix := item.get_closest_marker("posix")):
        pytest.skip(f"needs {posix.args[0]}")
    if not uses_gpu(item):
        return
    if not EMULATED_CHIPS and support.gpu_problem():
        pytest.skip(f"no usable GPU: {support.gpu_problem()}")
    if EMULATED_CHIPS and item.get_closest_marker("large"):
        pytest.skip("too much work for an emulated GPU")


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    """Runs a test on each back end."""
    return request.param


@pytest.fixture(scope="session", params=range(len(EMULATED_CHIPS) or 1), ids=EMULATED_CHIPS or ["cuda"])
def gpu(request):
    """Runs a test on each emulated chip, or else on the first GPU. It gives a device such as "cuda:1"."""
    return f"cuda:{request.param}"
