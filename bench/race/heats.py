"""Runs jobs in heats: each loads in a process of its own, all at once, and is then timed while the others are idle."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from bench import agree
from bench.race.engine import Job
from bench.record import Entry
from bench.worker import Worker, WorkerError

ENGINES = {
    "ort": "bench.race.ort_engine:Ort",
    "steppe": "bench.race.steppe_engine:Steppe",
    "torch": "bench.race.torch_engine:Torch",
}
SERIES = "bench.race.series:Series"


def judged(job: Job, entry: Entry) -> Entry:
    """Holds Steppe's distance to the accuracy table. A peer is wrong only for a NaN or a wrong shape."""
    if "off" not in entry:
        return entry
    if job.engine != "steppe":
        return entry if entry["off"] < agree.WRONG else entry | {"wrong": True}
    entry = entry | {"allowed": agree.allowed(job.folder.name, job.precision)}
    return entry if entry["off"] <= entry["allowed"] else entry | {"wrong": True}


def run_heat(jobs: list[Job], seconds: float) -> Iterator[tuple[Job, str, Entry]]:
    """Gives an entry for every case of every job. `seconds` limits a load, and the timing of a case."""
    with ThreadPoolExecutor(len(jobs)) as threads, ExitStack() as stack:
        workers = [stack.enter_context(Worker()) for _ in jobs]
        loads = [
            threads.submit(worker.create, seconds, SERIES if job.series else ENGINES[job.engine], job)
            for worker, job in zip(workers, jobs, strict=True)
        ]
        errors = [load.exception() for load in loads]
        for worker, job, error in zip(workers, jobs, errors, strict=True):
            for case in job.cases:
                try:
                    entry = {"error": str(error)} if error else judged(job, worker.call(seconds, "measure", case))
                except WorkerError as failure:
                    entry = {"error": str(failure)}
                yield job, case, entry
