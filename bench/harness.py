"""What the measuring scripts share: clocks, fresh processes, sessions and the command line."""

import argparse
import importlib
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

Result = TypeVar("Result")
Call = Callable[[], object]

PRECISIONS = ["tf32", "fp16", "fp32"]
PORTABLE = {"STEPPE_NO_HOPPER_KERNELS": "1"}  # The environment that gives Hopper the kernels of other chips.
PERIOD = 80.0  # Milliseconds of calls behind one figure.


def command_line(description: str | None, suite: str | None = None) -> argparse.ArgumentParser:
    program = suite and f"python -m bench {suite}"
    return argparse.ArgumentParser(program, None, description, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(text: str) -> int:
    """An option's type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def once(call: Call) -> float:
    """The milliseconds that one call takes."""
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def steady(call: Call, period: float = PERIOD) -> float:
    """The median milliseconds over about `period` milliseconds of calls, after five to warm up."""
    if (first := once(call)) > 1000:  # Warming up is lost in so long a call.
        return first
    warm = min(once(call) for _ in range(4))
    return statistics.median(once(call) for _ in range(int(min(max(period / warm, 3), 200))))


def wait_until_idle() -> None:
    """Returns when this process's threads have stopped spinning, or after a second."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.002:
            return


def fresh_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def in_fresh_process(function: Callable[..., Result], *arguments: object) -> Result:
    with fresh_worker() as worker:
        return worker.submit(function, *arguments).result()


def open_session(folder: Path, device: str, precision: str, engine: str = "steppe") -> Any:
    """The folder's model in `engine`, a module with ONNX Runtime's interface."""
    provider = f"{device.upper()}ExecutionProvider", {"precision": precision}
    return importlib.import_module(engine).InferenceSession(str(folder / "model.onnx"), providers=[provider])
