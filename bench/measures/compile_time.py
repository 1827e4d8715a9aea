"""Measures the processor time that `steppe compile` takes to fill an empty kernel cache. It needs no GPU.

Each model is compiled in a fresh process on one core, so compilations end one after another. NAME_qdq is the workload
NAME as ONNX Runtime's tools quantise it. NAME may also be any other model that the models' folder holds.
A compilation may be a batch of kernels. With STEPPE_COMPILE_BATCH_MS=0, the slowest one is the slowest kernel.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from importlib import import_module
from itertools import pairwise, product
from pathlib import Path

from bench import models, record, zoo
from bench.harness import PRECISIONS, command_line, in_fresh_process
from bench.quantized.files import to_int8

NAMES = ["resnet18_qdq", "faster_rcnn", "mask_rcnn", "cascade_mask_rcnn"]
QDQ = "_qdq"
POLL_SECONDS = 0.1


def compile_ahead(model: Path, target: str, precision: str, cache: Path) -> dict[str, float]:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    steppe = import_module("steppe")

    def fill() -> int:
        summary = steppe.compile_kernels(model, target=target, precision=precision, cache_dir=cache)
        return int(summary["kernels_compiled"])

    # The processor's clock at the start, and whenever another binary has appeared.
    marks, binaries = [time.process_time()], 0
    with ThreadPoolExecutor(1) as pool:
        filling, has_ended = pool.submit(fill), False
        while not has_ended:
            has_ended = bool(wait([filling], POLL_SECONDS).done)
            if (count := len(list(cache.glob("*.cubin")))) > binaries:
                marks.append(time.process_time())
                binaries = count
    kernels, cold = filling.result(), time.process_time() - marks[0]
    start = time.process_time()
    fill()
    warm = time.process_time() - start
    marks[0] += warm  # Planning comes before the first compilation.
    return {
        "Empty cache, core-s": cold,
        "Warm cache, core-s": warm,
        "Kernels": kernels,
        "Compilations": binaries,
        "Slowest compilation, s": max((b - a for a, b in pairwise(marks)), default=0.0),
    }


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--target", default="sm_90", help="the chip: %(default)s")
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    models.add_option(parser)
    record.add_options(parser)
    options = parser.parse_intermixed_args(arguments)
    recorder = record.start(parser, name, "cpu", options, usual_device="cpu")
    models.need_workloads(parser, options.models, {model.removesuffix(QDQ) for model in options.names})

    for model, precision in product(options.names, options.precisions):
        with tempfile.TemporaryDirectory() as scratch:
            folder = options.models / model.removesuffix(QDQ)
            file = Path(scratch, "quantised.onnx") if model.endswith(QDQ) else folder / "model.onnx"
            if model.endswith(QDQ):
                in_fresh_process(to_int8, folder / "model.onnx", file, "qdq", zoo.inputs(zoo.cases(folder)[0]))
            figures = in_fresh_process(compile_ahead, file, options.target, precision, Path(scratch, "kernels"))
        recorder.add_measure(f"{model} {precision} {options.target}", figures)
    return 0
