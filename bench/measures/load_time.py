"""Times the making of a session in a fresh process, with an empty kernel cache and with a warm one.

A load includes the driver's start, which any CUDA program pays once. GPU memory is that of the whole process after runs
of the model's largest case, so nothing else should use the GPU meanwhile.
"""

import os
import statistics
import tempfile
from importlib import import_module
from itertools import product
from pathlib import Path

from bench import models, record, zoo
from bench.driver import Driver
from bench.harness import PRECISIONS, command_line, in_fresh_process, once, open_session, positive

NAMES = ["resnet50", "faster_rcnn", "mask_rcnn", "cascade_mask_rcnn"]


def load(folder: Path, device: str, precision: str, cache: str) -> dict[str, float]:
    os.environ["STEPPE_CACHE_DIR"] = cache
    os.environ["CUDA_CACHE_DISABLE"] = "1"  # NVRTC keeps a cache of its own, which would warm a cold load.
    import_module("steppe")
    feed = zoo.inputs(max(zoo.cases(folder), key=lambda case: (case / "input_0.pb").stat().st_size))
    sessions = []
    driver = once(Driver) if device == "cuda" else 0
    session = once(lambda: sessions.append(open_session(folder, device, precision)))
    calls = [once(lambda: sessions[0].run(None, feed)) for _ in range(5)]
    figures = {"Load, s": (driver + session) / 1e3, "First call, ms": calls[0]}
    if device == "cuda":
        figures |= {"Driver's start, s": driver / 1e3, "GPU memory, MB": Driver().used_bytes() / 1e6}
    return figures


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    parser.add_argument("--warm", type=positive, default=3, help="loads with a warm cache, whose median is taken")
    models.add_option(parser)
    record.add_options(parser)
    options = parser.parse_intermixed_args(arguments)
    recorder = record.start(parser, name, options.device, options)
    models.need_workloads(parser, options.models, options.names)

    for model, precision in product(options.names, options.precisions):
        with tempfile.TemporaryDirectory() as cache:
            job = options.models / model, options.device, precision, cache
            cold, *warm = (in_fresh_process(load, *job) for _ in range(1 + options.warm))
        medians = {key: statistics.median(figures[key] for figures in warm) for key in cold}
        loads = {"Empty cache, s": cold["Load, s"], "Warm cache, s": medians.pop("Load, s")}
        recorder.add_measure(f"{model} {precision}", loads | medians)
    return 0
