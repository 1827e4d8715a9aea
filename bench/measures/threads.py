"""Checks what many threads get from one session on a GPU.

First the calls a second on `resnet50` at batch 1, with NumPy in and out, where eight threads must reach twice one
thread's. Two more rows tell why not: one leaves the tensors on the GPU, and in one no run leaves room for the others.
Then eight threads call `ocr_rec` with mixed shapes. Every answer must have the bits that one thread got, and memory
must stay flat after a warm-up. Nothing else should use the GPU meanwhile.
"""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import steppe
from bench import models, record, zoo
from bench.driver import Driver
from bench.harness import PRECISIONS, Call, command_line, open_session
from bench.measures.soak import resident_bytes
from bench.workloads.shapes import FAMILIES

THREADS = 8
COUNTS = [1, 2, 4, THREADS]
LEAST_GAIN = 2
SECONDS = 0.3
SHAPES = 12
STAGES = 5
ALLOWED_GROWTH = 1.02


def with_numpy(session: Any, feed: zoo.Feed) -> Call:
    return lambda: session.run(None, feed)


def on_the_gpu(session: Any, feed: zoo.Feed) -> Call:
    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, steppe.OrtValue.ortvalue_from_numpy(array, "cuda"))
    for output, array in zip(session.get_outputs(), session.run(None, feed), strict=True):
        binding.bind_ortvalue_output(output.name, steppe.OrtValue.ortvalue_from_numpy(array, "cuda"))
    return lambda: session.run_with_iobinding(binding)


def calls_a_second(calls: list[Call]) -> float:
    """With a thread for each of `calls`: the median of three periods, after one to warm up."""
    start = threading.Barrier(len(calls))

    def repeat(call: Call) -> float:
        start.wait()
        count, begun = 0, time.perf_counter()
        while (seconds := time.perf_counter() - begun) < SECONDS:
            call()
            count += 1
        return count / seconds

    with ThreadPoolExecutor(len(calls)) as pool:
        return float(np.median([sum(pool.map(repeat, calls)) for _ in range(4)][1:]))


def check_throughput(folder: Path, precision: str, recorder: record.Recorder) -> bool:
    def gain_of_threads(way: str, session: Any, prepare: Callable[[Any, zoo.Feed], Call]) -> float:
        rates = [calls_a_second([prepare(session, feed) for _ in range(count)]) for count in COUNTS]
        figures = {f"Calls/s from {count}": rate for count, rate in zip(COUNTS, rates, strict=True)}
        recorder.add_measure(f"{folder.name} {precision}, {way}", figures | {"Gain": rates[-1] / rates[0]})
        return rates[-1] / rates[0]

    feed, session = zoo.inputs(folder / "b1"), open_session(folder, "cuda", precision)
    gain = gain_of_threads("NumPy in and out", session, with_numpy)
    gain_of_threads("tensors on the GPU", session, on_the_gpu)
    with mock.patch.dict(os.environ, STEPPE_SHARED_GPU="0"):
        gain_of_threads("NumPy, STEPPE_SHARED_GPU=0", open_session(folder, "cuda", precision), with_numpy)
    return gain >= LEAST_GAIN


def check_mixed_shapes(folder: Path, precision: str, calls: int, recorder: record.Recorder) -> bool:
    gauges: dict[str, Callable[[], int]] = {"Host": resident_bytes, "GPU": Driver().used_bytes}
    family, session = FAMILIES[folder.name], open_session(folder, "cuda", precision)
    feeds = [family.feed(*shape) for shape in family.draw(SHAPES, seed=0)]
    expected = [[output.copy() for output in session.run(None, feed)] for feed in feeds]

    def is_wrong(index: int) -> bool:
        pairs = zip(session.run(None, feeds[index]), expected[index], strict=True)
        return not all(np.array_equal(got.view(np.uint32), wanted.view(np.uint32)) for got, wanted in pairs)

    def mismatches(seed: int) -> int:
        return sum(map(is_wrong, np.random.default_rng(seed).integers(0, SHAPES, calls // STAGES // THREADS).tolist()))

    together = threading.Barrier(THREADS)

    def take_the_most(_: int) -> None:
        """The pools keep what the busiest moment needed: every thread at the same shape, each holding its result."""
        for feed in feeds * 3:
            together.wait()
            held = session.run(None, feed)
            together.wait()
            del held

    wrong, readings = 0, []
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(take_the_most, range(THREADS)))
        for stage in range(1 + STAGES):
            wrong += sum(pool.map(mismatches, range(stage * THREADS, (stage + 1) * THREADS)))
            readings.append({name: gauge() for name, gauge in gauges.items()})
    growths = {f"{name} memory, last over first": readings[-1][name] / readings[0][name] for name in gauges}
    recorder.add_measure(f"{folder.name} {precision}, mixed shapes", {"Calls": calls, "Wrong answers": wrong} | growths)
    return wrong == 0 and max(growths.values()) <= ALLOWED_GROWTH


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    models.add_option(parser)
    record.add_options(parser)
    args = parser.parse_args(arguments)
    if args.calls < STAGES * THREADS:
        parser.error(f"--calls must be at least {STAGES * THREADS}")
    recorder = record.start(parser, suite, "cuda", args)
    models.need_workloads(parser, args.models, ["resnet50", "ocr_rec"])

    right = [check_throughput(args.models / "resnet50", precision, recorder) for precision in args.precisions]
    right.append(check_mixed_shapes(args.models / "ocr_rec", args.precisions[0], args.calls, recorder))
    return int(not all(right))
