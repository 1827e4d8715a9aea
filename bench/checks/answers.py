"""Checks the answers of every model folder under FOLDER, in an engine with ONNX Runtime's Python interface.

Outputs must match element by element or, with --whole, by the accuracy table of bench/README.md.
Each model runs its cases three times round, so that replays are checked as well as first calls.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from bench import agree, zoo
from bench.harness import PRECISIONS, command_line, open_session, positive
from bench.worker import Worker, WorkerError


def assert_close(got: zoo.Arrays, expected: zoo.Arrays) -> None:
    np.testing.assert_equal([str(a.shape) for a in got], [str(b.shape) for b in expected])
    for a, b in zip(got, expected, strict=True):
        if b.dtype.kind in "biu":
            np.testing.assert_array_equal(a, b)
        else:
            rtol, atol = (1e-2, 1e-3) if b.dtype.itemsize <= 2 else (1e-3, 1e-5)
            np.testing.assert_allclose(a.astype(float), b.astype(float), rtol, atol)


def answered_cases(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob("*/output_0.pb"))


class Check:
    def __init__(self, folder: Path, precision: str, options: argparse.Namespace) -> None:
        self.folder, self.precision, self.options = folder, precision, options
        self.session = open_session(folder, options.device, precision, options.engine)

    def worst_distance(self) -> float:
        """Without --whole it is 0, and a mismatch raises."""
        worst = 0.0
        for case in answered_cases(self.folder) * self.options.rounds:
            got, expected = self.session.run(None, zoo.inputs(case)), zoo.expected(case)
            np.testing.assert_equal([str(a.dtype) for a in got], [str(b.dtype) for b in expected])
            if self.options.whole:
                worst = max(worst, agree.distance(self.folder.name, self.precision, got, expected))
            else:
                assert_close(got, expected)
        return worst


def passes(options: argparse.Namespace, job: tuple[Path, str]) -> bool:
    folder, precision = job
    limit = agree.allowed(folder.name, precision)
    try:
        with Worker() as worker:
            worker.create(options.timeout, f"{__name__}:Check", folder, precision, options)
            worst = worker.call(options.timeout, "worst_distance")
        passed, remark = worst <= limit, f"off by {worst:.2g}, allowed {limit:.2g}" if options.whole else ""
    except WorkerError as error:
        passed, remark = False, str(error)
    if remark:
        print(f"{folder.name} {precision}: {'' if passed else 'FAILED: '}{remark}\n", end="", flush=True)
    return passed


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--engine", default="steppe")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--precision", nargs="+", default=["fp32"], choices=PRECISIONS)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--timeout", type=positive, default=240, help="seconds to load a model, or to run its cases")
    parser.add_argument("--jobs", type=positive, default=max(zoo.cores() // 2, 1), help="models at a time")
    parser.add_argument("--allow", type=int, default=0, help="failures that still exit 0")
    options = parser.parse_intermixed_args(arguments)
    folders = [options.folder / name for name in options.names or zoo.models(options.folder)]
    if not folders or not all(map(answered_cases, folders)):
        parser.error("every model needs at least one case with expected outputs")

    with ThreadPoolExecutor(options.jobs) as pool:
        outcomes = list(pool.map(partial(passes, options), product(folders, options.precision)))
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return int(outcomes.count(False) > options.allow)
