"""A pytest plugin that fills a kernel cache for the tests on a real GPU, on a machine that has none.

Each test of the GPU goes as far as its first session, whose kernels the real NVRTC compiles. The emulator cannot load
those, which ends the test. Nothing is checked. bench/README.md has the command.
"""

import os

import pytest


def pytest_sessionstart():
    import operator_cases
    from conftest import EMULATED_CHIPS

    os.environ["STEPPE_NVRTC"] = ""
    EMULATED_CHIPS.clear()
    operator_cases.is_emulated = lambda _device: False


def pytest_collection_modifyitems(items):
    from conftest import uses_gpu

    items[:] = filter(uses_gpu, items)
    for item in items:
        item.add_marker(pytest.mark.xfail(reason="only compiled"))
