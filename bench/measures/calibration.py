"""What `steppe calibrate` repairs, with mma.sync forced and a cost model that starts from another chip's rates.

Each case runs with every tile and split-K forced in turn, which gives each layer's time with each. A figure is how much
longer the run takes with the cost model's choices than with each layer's best, in percent.
"""

import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

from bench import models, record, zoo
from bench.harness import PORTABLE, PRECISIONS, Result, command_line, open_session
from bench.measures import sweeps

USUAL_TARGETS = ["resnet50", "bert_base", "unet_nchw", "ocr_rec"]
# A forced tile would also force these fusions, and the sweep would miss the layers that they take.
UNFUSED = {"STEPPE_SKIP_PASSES": "fuse_stems,fuse_pointwise"}


def percent_lost(run: sweeps.Table, times: dict[str, dict[str, float]]) -> float:
    """Both sides come from the sweep, so that a choice which is the best loses nothing to noise."""
    lost, best_run = 0.0, sum(map(sweeps.added, run))
    for (problem, schedule), time in sweeps.kernel_times(run):
        if not problem.startswith("attention"):
            best = min(times[problem].values())
            lost += times[problem].get(schedule, time) - best
            best_run += best - time
    return 100 * lost / best_run


def measure(how: Callable[[Callable[[], Any], zoo.Feed], Result], case: Path, precision: str) -> Result:
    return how(partial(open_session, case.parent, "cuda", precision), zoo.inputs(case))


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument(
        "targets", nargs="*", metavar="NAME[/CASE]", default=USUAL_TARGETS, help=f"default: {USUAL_TARGETS}"
    )
    models.add_option(parser, "workloads")
    parser.add_argument("--precisions", nargs="+", default=["fp16"], choices=PRECISIONS, help="default: %(default)s")
    parser.add_argument("--rates-of", default="89", metavar="CHIP", help="default: %(default)s, as of an RTX 4070")
    parser.add_argument("--seconds", default="60", help="of calibration for each precision, at most: %(default)s")
    parser.add_argument("--program", default="steppe", help="the command line's program: %(default)s")
    record.add_options(parser)
    options = parser.parse_intermixed_args(arguments)
    recorder = record.start(parser, suite, "cuda", options)
    names = dict.fromkeys(target.partition("/")[0] for target in options.targets)
    if unwritten := models.write_missing(models.SETS["workloads"], options.models, names):
        parser.error(f"cannot write {', '.join(unwritten)}")
    jobs = list(product(zoo.chosen_cases(options.models, options.targets), options.precisions))

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, PORTABLE | UNFUSED, STEPPE_RATES_OF=options.rates_of, STEPPE_CACHE_DIR=cache),
    ):
        swept = [(measure(sweeps.sweep, *job), measure(sweeps.unforced, *job)) for job in jobs]
        for precision in options.precisions:
            command = [options.program, "calibrate", "--precision", precision, "--seconds", options.seconds]
            subprocess.run(command, check=True)
        for (case, precision), (times, before) in zip(jobs, swept, strict=True):
            after = measure(sweeps.unforced, case, precision)
            figures = {"Before": percent_lost(before, times), "After": percent_lost(after, times)}
            recorder.add_measure(f"{case.parent.name}/{case.name} {precision}", figures)
    return 0
