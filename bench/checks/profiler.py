"""Checks the profiler on the model folders under MODELS.

For each case, in median microseconds: a call with the profiler off, what the profiler adds to it, and how a profiled
call divides into kernels, copies, waits, the host and the remainder that nothing explains. The exit status is 1 if the
overhead or the remainder passes 5% of the unprofiled time, or 20 microseconds if that is more.
"""

import json
import statistics
import tempfile
from pathlib import Path

import steppe
from bench import zoo
from bench.harness import PRECISIONS, command_line

KINDS = ["kernel", "copy", "wait", "host"]
COLUMNS = ["unprofiled", "overhead", *KINDS, "remainder", "allowed"]


def figures(profile: steppe.Profile) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        profile.save(Path(folder) / "profile.json")
        saved = json.loads((Path(folder) / "profile.json").read_text())
    runs = []
    for run in saved["runs"]:
        spent = dict.fromkeys(KINDS, 0.0)
        for kind, _, _, start, end in run["spans"]:
            spent[kind] += end - start
        runs.append(spent | {"wall": run["wall_us"], "remainder": run["wall_us"] - sum(spent.values())})
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    unprofiled = statistics.median(saved["unprofiled_us"])
    allowed = max(0.05 * unprofiled, 20)
    return medians | {"unprofiled": unprofiled, "overhead": medians["wall"] - unprofiled, "allowed": allowed}


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--precision", choices=PRECISIONS, default="tf32")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--without-copies", action="store_true")
    options = vars(parser.parse_intermixed_args(arguments))
    try:
        cases = zoo.chosen_cases(options.pop("models"), options.pop("names"))
    except ValueError as error:
        parser.error(str(error))

    print(f"{'case':30}", *(f"{column:>10}" for column in COLUMNS))
    misses = 0
    for case in cases:
        row = figures(steppe.profile(case.parent / "model.onnx", zoo.inputs(case), **options))
        missed = max(row["overhead"], row["remainder"]) > row["allowed"]
        misses += missed
        cells = (f"{row[column]:10.1f}" for column in COLUMNS)
        print(f"{case.parent.name + '/' + case.name:30}", *cells, "MISSED" if missed else "", flush=True)
    return int(misses > 0)
