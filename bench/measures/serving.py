"""Measures Steppe inside a server's pipeline, on `resnet50` at batch 1. Nothing else should use the GPU meanwhile.

pipeline  A PyTorch kernel, a run and a PyTorch kernel, many times on one stream with no wait, and then as one captured
          graph. Both must give the blocking form's bits, with flat memory.
enqueue   The host's time for an enqueue from C++. The target is under 25 microseconds.
streams   The runs a second from one thread with several streams. The target is twice the blocking rate.
plugin    What ONNX Runtime and the plugin add to a bound run of each case of --workloads. The two sessions take turns,
          and the figure is the median difference, with its interquartile range. The target is 40 microseconds.
"""

import argparse
import ctypes
import importlib
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import steppe
from bench import driver, models, record, zoo
from bench.harness import PRECISIONS, Call, command_line, once, open_session, positive, wait_until_idle
from bench.measures.soak import resident_bytes
from bench.measures.threads import ALLOWED_GROWTH
from bench.workloads import recipes
from steppe import ort_plugin

MOST_ENQUEUE_MICROSECONDS = 25
LEAST_GAIN = 2
MOST_PLUGIN_MICROSECONDS = 40
PLUGIN_SECONDS_A_RUN = 25e-6
WARM_UP_CALLS = 6
LEAST_TURNS = 16
STREAM_COUNTS = [1, 2, 4, 8]
PICTURES = 16
NON_BLOCKING = 1
NVIDIA = 0x10DE


def bind(session: Any, feed: zoo.Feed, outputs: zoo.Arrays, engine: Any = steppe) -> tuple[Any, Any]:
    """A binding to copies on the GPU, and the copy of the last output."""
    binding, names = session.io_binding(), [output.name for output in session.get_outputs()]
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, engine.OrtValue.ortvalue_from_numpy(array, "cuda", 0, NVIDIA))
    for name, array in zip(names, outputs, strict=True):
        binding.bind_ortvalue_output(name, value := engine.OrtValue.ortvalue_from_numpy(array, "cuda", 0, NVIDIA))
    return binding, value


def check_pipeline(args: argparse.Namespace, precision: str, recorder: record.Recorder) -> bool:
    torch, folder = importlib.import_module("torch"), args.models / "resnet50"
    session, stream = open_session(folder, "cuda", precision), torch.cuda.Stream()
    ((name, picture),) = zoo.inputs(folder / "b1").items()
    pictures = [torch.from_numpy(np.roll(picture, shift, -1)).cuda() for shift in range(PICTURES)]
    expected = [torch.from_dlpack(session.run_on_device(None, {name: x * 0.5})[0]) + 1 for x in pictures]
    wrong, held, graph = torch.zeros((), dtype=torch.int64, device="cuda"), pictures[0].clone(), torch.cuda.CUDAGraph()
    gauges: dict[str, Callable[[], int]] = {"Host": resident_bytes, "GPU": driver.Driver().used_bytes}

    def enqueue(x: Any) -> Any:
        outputs, _ = session.enqueue(None, {name: x * 0.5}, stream)
        return torch.from_dlpack(outputs[0]) + 1

    def replay(x: Any) -> Any:
        held.copy_(x)
        graph.replay()
        return captured

    def repeat(step: Callable[[Any], Any], count: int) -> dict[str, int]:
        for index in range(count):
            wrong.add_((step(pictures[index % PICTURES]) != expected[index % PICTURES]).any())
        stream.synchronize()
        return {gauge: read() for gauge, read in gauges.items()}

    with torch.cuda.graph(graph, stream=stream):
        captured = enqueue(held)
    passed = True
    for way, step in (("on one stream", enqueue), ("as one captured graph", replay)):
        with torch.cuda.stream(stream):
            wrong.zero_()
            torch.cuda._sleep(100_000_000)  # The queue fills, as it may later.
            before, start = repeat(step, max(args.runs // 20, PICTURES)), time.perf_counter()
            after, seconds = repeat(step, args.runs), time.perf_counter() - start
            figures = {"Runs": args.runs, "Wrong answers": int(wrong), "Each, µs": seconds / args.runs * 1e6}
        growths = {f"{gauge} memory, last over first": after[gauge] / before[gauge] for gauge in gauges}
        recorder.add_measure(f"resnet50 {precision}, {way}", figures | growths)
        passed &= figures["Wrong answers"] == 0 and max(growths.values()) <= ALLOWED_GROWTH
    return passed


def check_enqueue(args: argparse.Namespace, precision: str, recorder: record.Recorder) -> bool:
    folder, bursts = args.models / "resnet50", max(args.runs // 400, 1)
    command = [args.program, folder / "model.onnx", folder / "b1" / "input_0.pb", precision, str(bursts)]
    call, queued, blocking = map(float, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split())
    figures = {"Enqueue, µs": call, "A queued run, µs": queued, "A blocking run, µs": blocking}
    recorder.add_measure(f"resnet50 {precision}, from C++", figures)
    return call < MOST_ENQUEUE_MICROSECONDS


def check_streams(args: argparse.Namespace, precision: str, recorder: record.Recorder) -> bool:
    folder, runs = args.models / "resnet50", max(args.runs // 10, max(STREAM_COUNTS))
    session, feed = open_session(folder, "cuda", precision), zoo.inputs(folder / "b1")
    expected = session.run(None, feed)
    bound = [bind(session, feed, [np.zeros_like(one) for one in expected]) for _ in range(max(STREAM_COUNTS))]
    streams = [ctypes.c_void_p() for _ in bound]
    driver.Driver()
    for stream in streams:
        driver.call("cuStreamCreate", ctypes.byref(stream), NON_BLOCKING)

    def blocking() -> None:
        for _ in range(runs):
            session.run_with_iobinding(bound[0][0])

    def in_flight(count: int) -> None:
        lanes = [(binding, stream.value) for (binding, _), stream in zip(bound[:count], streams, strict=False)]
        handles = [session.enqueue_with_iobinding(*lanes[index % count]) for index in range(runs)]
        for handle in handles[-count:]:
            handle.wait()

    def rate(work: Callable[[], None]) -> float:
        work()
        start = time.perf_counter()
        work()
        return runs / (time.perf_counter() - start)

    alone, rates = rate(blocking), {count: rate(partial(in_flight, count)) for count in STREAM_COUNTS}
    wrong = sum(not np.array_equal(last.numpy(), expected[-1]) for _, last in bound)
    figures = {"Runs/s blocking": alone} | {f"Runs/s on {count}": value for count, value in rates.items()}
    gain = max(rates.values()) / alone
    recorder.add_measure(f"resnet50 {precision}, streams", figures | {"Gain": gain, "Wrong answers": wrong})
    return gain >= LEAST_GAIN and wrong == 0


def in_turns(calls: list[Call], seconds: float) -> np.ndarray:
    """The microseconds of each call, by turn. Turns are short and reverse their order, so all meet the same clocks."""
    for call in calls * WARM_UP_CALLS:
        call()
    wait_until_idle()  # CUDA graphs are built in the background.
    turns: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(turns) < LEAST_TURNS or time.perf_counter() < end:
        step = -1 if len(turns) % 2 else 1
        # The first call of a turn finds the caches full of the other session's weights.
        times = [[once(call) for _ in range(2)][-1] * 1e3 for call in calls[::step]]
        turns.append(times[::step])
    return np.array(turns)


def check_plugin(args: argparse.Namespace, precision: str, recorder: record.Recorder) -> bool:
    onnxruntime, passed = importlib.import_module("onnxruntime"), True
    for name in args.workloads:
        folder = args.models / name
        options = ort_plugin.session_options(gpu_tensors=True, precision=precision)
        # ONNX Runtime's own rewrites would give Steppe another graph to run.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        sessions = open_session(folder, "cuda", precision), onnxruntime.InferenceSession(folder / "model.onnx", options)
        for case in zoo.cases(folder):
            feed = zoo.inputs(case)
            calls: list[Call] = [
                partial(session.run_with_iobinding, bind(session, feed, session.run(None, feed), engine)[0])
                for session, engine in zip(sessions, (steppe, onnxruntime), strict=True)
            ]
            turns = in_turns(calls, args.runs * PLUGIN_SECONDS_A_RUN)
            own, through = np.median(turns, axis=0).tolist()
            low, added, high = np.percentile(turns[:, 1] - turns[:, 0], [25, 50, 75]).tolist()
            figures = {"Steppe, µs": own, "Plugin, µs": through, "Added, µs": added, "Spread, µs": high - low}
            recorder.add_measure(f"{name}/{case.name} {precision}, bound", figures)
            passed &= added <= MOST_PLUGIN_MICROSECONDS
    return passed


PARTS = {"pipeline": check_pipeline, "enqueue": check_enqueue, "streams": check_streams, "plugin": check_plugin}


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--runs", type=positive, default=10_000, help="of the pipeline; the other parts scale with it")
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    parser.add_argument("--workloads", nargs="+", default=list(recipes.CASES), choices=recipes.CASES, metavar="NAME")
    parser.add_argument("--program", type=Path, default=Path("build/tests/enqueue_cost"))
    models.add_option(parser)
    record.add_options(parser)
    args = parser.parse_args(arguments)
    if "enqueue" in args.parts and not args.program.is_file():
        parser.error(f"there is no program {args.program}")
    recorder = record.start(parser, suite, "cuda", args)
    models.need_workloads(parser, args.models, {"resnet50", *(args.workloads if "plugin" in args.parts else [])})
    right = [PARTS[part](args, precision, recorder) for part in args.parts for precision in args.precisions]
    return int(not all(right))
