"""Fits the cost model that chooses the wgmma kernel's schedule.

    python -m bench.fit_tiles sweep MODELS TIMES.json.xz [NAME...]   # on the GPU
    python -m bench.fit_tiles fit [TIMES.json.xz...] [--write]      # by default, the data that is kept

`sweep` runs each model at several shapes with every schedule forced in turn, and keeps the time that each kernel adds
to the run. `fit` finds a weight for each term of the model, and reports how far its choices are from the best ones,
on the problems it was fitted to and on problems held out.
"""

import csv
import json
import lzma
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from bench import zoo
from bench.harness import command_line, open_session

WEIGHTS = Path(__file__).parents[1] / "src/cuda/kernels/matmul/sm90/cost_weights.inc"
KEPT_TIMES = Path(__file__).parent / "tile_times" / "h200.json.xz"
MOST_SCHEDULES = 56
MORE_SHAPES: dict[str, list[tuple[int, ...]]] = {
    "resnet50": [(2, 3, 224, 224), (8, 3, 224, 224)],
    "ocr_rec": [(2, 3, 48, 232)],
    "bert_base": [(1, 32), (2, 256)],
}
Times = dict[str, float]  # "problem | schedule | terms" -> microseconds.
Problem = tuple[np.ndarray, np.ndarray]  # The terms and the time of each schedule.


def feeds_of(folder: Path) -> list[zoo.Feed]:
    feeds = [zoo.inputs(case) for case in zoo.cases(folder)]
    more = [{k: np.resize(v, shape) for k, v in feeds[0].items()} for shape in MORE_SHAPES.get(folder.name, [])]
    return feeds + more


def run_every_schedule(session: Any, feed: zoo.Feed, schedules: int = MOST_SCHEDULES) -> None:
    """A session heeds the forced schedule only if one was forced when it was made."""
    from steppe import OrtValue

    binding = session.io_binding()
    for name, array in feed.items():
        binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array, "cuda", 0))
    for output in session.get_outputs():
        binding.bind_output(output.name, "cuda")
    for schedule in range(schedules):
        os.environ["STEPPE_TILE"] = str(schedule)
        wanted, deadline = session.stats()["graph_runs"] + 2, time.monotonic() + 0.1
        while session.stats()["graph_runs"] < wanted and time.monotonic() < deadline:
            session.run_with_iobinding(binding)


def launch_tables(trace: str) -> list[list[dict[str, str]]]:
    return [list(csv.DictReader(table.splitlines()[1:], delimiter="\t")) for table in trace.split("\n# ")]


def sweep(folders: list[Path]) -> Times:
    samples = defaultdict(list)
    with tempfile.NamedTemporaryFile("r") as trace, ThreadPoolExecutor(6) as pool:
        os.environ |= {"STEPPE_TRACE": trace.name, "STEPPE_TILE": "0"}
        jobs = list(product(folders, ["tf32", "fp16"]))
        sessions = list(pool.map(lambda job: open_session(job[0], "cuda", job[1]), jobs))
        for folder, _ in jobs:
            for feed in feeds_of(folder):
                run_every_schedule(sessions[0], feed)
            del sessions[0]
        for table in launch_tables(trace.read()):
            for launch in table:
                if " | " in (launch["note"] or "") and launch["added"] != "-":
                    samples[launch["note"]].append(float(launch["added"]))
    return {note: statistics.median(times) for note, times in samples.items()}


def current_weights() -> dict[str, float]:
    return {name: float(weight) for name, weight in re.findall(r"CostTerms::(\w+), (.+)\}", WEIGHTS.read_text())}


def by_problem(times: Times, names: Iterable[str]) -> list[Problem]:
    rows = defaultdict(list)
    for note, microseconds in times.items():
        problem, _, terms = note.split(" | ")
        values = dict(term.split("=") for term in terms.split())
        rows[problem].append([*(float(values[name]) for name in names), microseconds])
    tables = [np.array(table) for table in rows.values() if len(table) > 1]
    return [(table[:, :-1], table[:, -1]) for table in tables if table[:, -1].min() > 0.5]


def fit(problems: list[Problem]) -> np.ndarray:
    """Least squares on the differences within each problem, with most weight on the schedules near its best."""
    from scipy.optimize import nnls

    left, right = [], []
    for terms, times in problems:
        care = (times.min() / times) ** 4
        care /= care.sum()
        scale = np.sqrt(care) / times.min()
        left.append((terms - care @ terms) * scale[:, None])
        right.append((times - care @ times) * scale)
    return nnls(np.concatenate(left), np.concatenate(right))[0]


def regrets(problems: list[Problem], weights: np.ndarray) -> list[float]:
    return [times[np.argmin(terms @ weights)] / times.min() - 1 for terms, times in problems]


def main() -> None:
    parser = command_line(__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    sweeping, fitting = commands.add_parser("sweep"), commands.add_parser("fit")
    sweeping.add_argument("models", type=Path)
    sweeping.add_argument("times", type=Path)
    sweeping.add_argument("names", nargs="*")
    fitting.add_argument("times", type=Path, nargs="*", default=[KEPT_TIMES])
    fitting.add_argument("--write", action="store_true", help=f"replace {WEIGHTS.name}")
    args = parser.parse_args()
    if args.command == "sweep":
        times = sweep([args.models / name for name in args.names or zoo.models(args.models)])
        args.times.write_bytes(lzma.compress(json.dumps(times).encode()))
        return

    current = current_weights()
    sweeps = [json.loads(lzma.decompress(path.read_bytes())) for path in args.times]
    problems = [problem for times in sweeps for problem in by_problem(times, current)]
    weights = fit(problems)
    held_out = regrets(problems[::2], fit(problems[1::2])) + regrets(problems[1::2], fit(problems[::2]))
    print(f"{len(problems)} problems. The choice is slower than the best schedule by, on average:")
    print(f"{np.mean(regrets(problems, weights)):.1%} where fitted, {np.mean(held_out):.1%} where held out")
    print(f"{np.mean(regrets(problems, np.array(list(current.values())))):.1%} with the weights in {WEIGHTS.name}")
    if args.write:
        fitted = zip(current, weights, strict=True)
        WEIGHTS.write_text("".join(f'CostWeight{{"{name}", &CostTerms::{name}, {w:.4g}}},\n' for name, w in fitted))


if __name__ == "__main__":
    main()
