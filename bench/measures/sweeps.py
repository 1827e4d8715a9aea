"""What the suites that force every tile in turn share. Times are the microseconds that a kernel adds to its run."""

import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from bench import zoo
from bench.fit_tiles import launch_tables, run_every_schedule

MATRIX_KINDS = "conv", "matmul", "attention"
Table = list[dict[str, str]]  # One run's launches.
Choice = tuple[str, str]  # A problem and a schedule.


def traced(open_session: Callable[[], Any], run: Callable[[Any], object], **environment: str) -> list[Table]:
    """The tables that a new session leaves."""
    with tempfile.TemporaryDirectory() as folder:
        trace = Path(folder, "trace.tsv")
        with mock.patch.dict(os.environ, STEPPE_TRACE=str(trace), **environment):
            run(open_session())
        return launch_tables(trace.read_text())


def added(launch: dict[str, str]) -> float:
    return 0 if launch["added"] == "-" else float(launch["added"])


def kernel_times(table: Table) -> list[tuple[Choice, float]]:
    """For each matrix kernel that has a choice of tiles, with the launch that adds up its splits."""
    times: dict[tuple[str, str, str], float] = defaultdict(float)
    for launch in table:
        problem, _, schedule = (launch["note"] or "").rpartition(": ")
        if launch["kind"] == "attention":
            problem, schedule = launch["shape"], f"variant {launch['variant']}, {schedule}"
        if launch["kind"] in MATRIX_KINDS and problem and schedule:
            times[launch["node"], f"{launch['kind']} {problem}", schedule] += added(launch)
    return [((problem, schedule), time) for (_, problem, schedule), time in times.items()]


def sweep(open_session: Callable[[], Any], feed: zoo.Feed) -> dict[str, dict[str, float]]:
    """By problem and schedule: the median over the layers and runs that have them."""
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for table in traced(open_session, lambda session: run_every_schedule(session, feed), STEPPE_TILE="0"):
        for (problem, schedule), time in kernel_times(table):
            samples[problem][schedule].append(time)
    return {problem: {key: statistics.median(x) for key, x in times.items()} for problem, times in samples.items()}


def unforced(open_session: Callable[[], Any], feed: zoo.Feed) -> Table:
    """A run with the cost model's own choices."""
    return traced(open_session, lambda session: run_every_schedule(session, feed, schedules=1))[-1]
