"""Times Steppe beside its peers, and holds its answers to the accuracy table.

Models that are missing from --models are written first. Times are the median milliseconds of a call, waited for:
`device` with inputs and outputs on the device, and `host` from NumPy to NumPy. `off` is the distance from the expected
outputs. The exit status is 1 if Steppe is wrong, fails, crashes or times out on any case.
"""

import argparse
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

from bench import agree, models, record, zoo
from bench.harness import PRECISIONS, command_line, positive
from bench.race.engine import Job
from bench.race.heats import ENGINES, run_heat
from bench.race.series import SERIES
from bench.race.suites import SUITES, Suite
from bench.record import Entry, Row

ORT_SETTINGS = ["nchw", "nhwc", "fused"]


def parser_for(name: str) -> argparse.ArgumentParser:
    suite = SUITES[name]
    parser = command_line(f"{suite.about}.\n\n{__doc__}", name)
    add = parser.add_argument
    add("targets", nargs="*", metavar="NAME[/CASE]", default=suite.targets, help="by default, the whole suite")
    if suite.models:
        models.add_option(parser, suite.models)
    else:
        add("--models", type=Path, required=True, help="the models' folder")
    add("--engines", nargs="+", default=suite.engines, choices=ENGINES, help="default: %(default)s")
    add("--precisions", nargs="+", default=suite.precisions, choices=PRECISIONS, help="default: %(default)s")
    add("--device", default=suite.device, choices=["cuda", "cpu"])
    add("--copies", action="store_true", help="also time NumPy to NumPy")
    add("--ort-settings", nargs="+", default=ORT_SETTINGS, choices=ORT_SETTINGS, help="ONNX Runtime gets the best one")
    add("--together", type=positive, default=suite.together, help="processes that load at once: %(default)s")
    add(
        "--milliseconds",
        type=positive,
        default=suite.milliseconds,
        help="how long to time each figure for: %(default)s",
    )
    add("--timeout", type=positive, default=280, help="seconds to load a model, or to time a case: %(default)s")
    add("--traces", type=Path, metavar="FOLDER", help="write Steppe's table of launches for each model here")
    record.add_options(parser)
    return parser


def cases_by_model(suite: Suite, root: Path, targets: list[str]) -> dict[str, list[str]]:
    """The detectors' blank picture runs only when it is named."""
    if suite.series:
        return {target: ["series"] for target in targets}
    chosen: dict[str, list[str]] = {}
    for case in zoo.chosen_cases(root, targets) if targets else []:
        if case.name != "blank" or f"{case.parent.name}/blank" in targets:
            chosen.setdefault(case.parent.name, []).append(case.name)
    return chosen


def jobs_for(suite: Suite, chosen: dict[str, list[str]], options: argparse.Namespace) -> Iterator[Job]:
    model_set = models.SETS.get(suite.models)
    for (name, cases), precision, engine in product(chosen.items(), options.precisions, sorted(options.engines)):
        job = Job(
            engine,
            options.models / name,
            tuple(cases),
            precision,
            options.device,
            copies=options.copies,
            series=suite.series,
            period=options.milliseconds,
            ort_settings=tuple(options.ort_settings),
            traces=options.traces,
        )
        if engine == "torch":
            if model_set and name in model_set.in_torch and precision != "fp32" and not suite.series:
                yield from (replace(job, cases=(case,), for_torch=model_set.for_torch) for case in cases)
        # A detector's converted file does not load, and a half cannot hold the threshold of `branch`.
        elif not (engine == "ort" and precision == "fp16" and name.endswith((*agree.DETECTORS, "branch"))):
            yield job


def heats_of(jobs: list[Job], together: int) -> Iterator[list[Job]]:
    """PyTorch comes last and apart, since its compiling takes minutes."""
    for group in ([job for job in jobs if job.engine != "torch"], [job for job in jobs if job.engine == "torch"]):
        yield from (group[first : first + together] for first in range(0, len(group), together))


def describe(entry: Entry, peers: Row) -> str:
    if "error" in entry:
        return f"FAILED: {entry['error']}"
    figures = "  ".join(f"{key} {value:.3g}" for key, value in entry.items() if isinstance(value, float))
    if entry.get("wrong"):
        return f"WRONG: {figures}"
    gains = (f"  {peer['device'] / entry['device']:.2f}x {name}" for name, peer in peers.items() if "device" in peer)
    return figures + "".join(gains)


def race(jobs: list[Job], options: argparse.Namespace, recorder: record.Recorder) -> list[str]:
    """Returns the cases that Steppe did not get right."""
    rows: dict[str, Row] = {}
    failures = []
    for heat in heats_of(jobs, options.together):
        for job, case, entry in run_heat(heat, options.timeout):
            label = job.label(case)
            row = rows.setdefault(label, {})
            recorder.add_row(label, {job.engine: entry})
            print(f"{label} {job.engine}: {describe(entry, row if job.engine == 'steppe' else {})}", flush=True)
            row[job.engine] = entry
            if job.engine == "steppe" and ("error" in entry or "wrong" in entry):
                failures.append(label)
    return failures


def main(name: str, arguments: list[str]) -> int:
    suite, parser = SUITES[name], parser_for(name)
    options = parser.parse_intermixed_args(arguments)
    model_set = models.SETS.get(suite.models)
    targets = list(options.targets or (model_set.names() if model_set else zoo.models(options.models)))
    if not targets:
        parser.error(f"there are no models under {options.models}")
    if suite.series and not set(targets) <= SERIES.keys():
        parser.error(f"only {' and '.join(SERIES)} have a series")
    if options.device == "cpu":
        options.engines = [engine for engine in options.engines if engine != "torch"]
    recorder = record.start(parser, name, options.device, options, suite.device)
    try:
        if options.traces:
            options.traces.mkdir(parents=True, exist_ok=True)
        names = dict.fromkeys(target.partition("/")[0] for target in targets)
        unwritten = models.write_missing(model_set, options.models, names) if model_set else []
        written = [target for target in targets if target.partition("/")[0] not in unwritten]
        jobs = list(jobs_for(suite, cases_by_model(suite, options.models, written), options))
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if not jobs and not unwritten:
        parser.error("none of the chosen engines runs these models in these precisions")

    with mock.patch.dict(os.environ, suite.environment):
        failures = unwritten + race(jobs, options, recorder)
    print(f"Failed or wrong: {', '.join(failures) or 'none'}")
    return int(bool(failures))
