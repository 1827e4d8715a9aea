"""Hunts for wrong answers and performance cliffs in short random programs at production sizes.

    python -m bench hunt 0-599 --check --budget 240   # answers only
    python -m bench hunt 0-199                        # answers and times, beside ONNX Runtime and PyTorch

A seed gives one program, exported from PyTorch with dynamic extents. Its verdict is one of:

    FAILED   Steppe refused the model, failed, crashed or timed out
    WRONG    the relative error is over 0.01, and over three times ONNX Runtime's if that ran and is under 0.1
    CLIFF    the time is over 1.25 times the faster peer's, plus 10 microseconds
    skipped  PyTorch could not make or export the program
    fine     none of these

A WRONG program runs again with each layer's result as an output: `layers` gives each one's own error, and `apart` the
distance between the two runs' answers. The exit status is 1 for any FAILED, WRONG or CLIFF, or if no seed reached
Steppe. It needs torch.
"""

import argparse
import fcntl
import math
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from bench import record, zoo
from bench.harness import command_line, positive
from bench.hunt.verdict import mean_gain, tally, verdict
from bench.record import Row
from bench.worker import Worker, WorkerError

TRIAL = "bench.hunt.trial:Trial"
TRIAL_OF_MORE_LAYERS = "bench.hunt.trial:TrialOfMoreLayers"
SECONDS_FOR_TORCH = 120


def seed_range(text: str) -> range:
    if not (match := re.fullmatch(r"(\d+)(?:-(\d+))?", text)) or int(match[2] or match[1]) < int(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is neither a seed nor a range such as 0-199")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


def as_ranges(seeds: list[int]) -> str:
    """In the form that the command takes."""
    present = set(seeds)
    firsts = sorted(seed for seed in present if seed - 1 not in present)
    lasts = sorted(seed for seed in present if seed + 1 not in present)
    return " ".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


class Hunt:
    def __init__(self, options: argparse.Namespace, recorder: record.Recorder, scratch: Path) -> None:
        self.options, self.recorder, self.scratch = options, recorder, scratch
        self.seeds = list(dict.fromkeys(seed for seeds in options.seeds for seed in seeds))
        self.waiting = iter(self.seeds)
        self.deadline = time.monotonic() + options.budget
        self.rows: dict[int, Row] = {}
        self.lock = threading.Lock()

    def next_seed(self) -> int | None:
        with self.lock:
            return next(self.waiting, None) if time.monotonic() < self.deadline else None

    @contextmanager
    def gpu(self, mode: int) -> Iterator[None]:
        """Timing has the GPU to itself, and making programs shares it. Checking alone takes no turns."""
        with open(self.scratch / "gpu.lock", "w") as lock:
            if not self.options.check:
                fcntl.flock(lock, mode)
            yield

    def prepare(self, worker: Worker, seed: int, folder: Path, row: Row) -> bool:
        keep = bool(self.options.keep)
        trial = TRIAL_OF_MORE_LAYERS if self.options.more_layers else TRIAL
        try:
            with self.gpu(fcntl.LOCK_SH):
                worker.create(SECONDS_FOR_TORCH, trial, seed, self.options.device, folder)
            row["torch"] = worker.call(SECONDS_FOR_TORCH, "describe")
            worker.call(SECONDS_FOR_TORCH, "export", keep or not self.options.check, keep)
        except WorkerError as error:
            row["steppe"] = {"skipped": str(error)}
            return False
        return True

    def step(self, worker: Worker, row: Row, engine: str, method: str, *arguments: str) -> None:
        """Adds a call's figures, or its failure, to the engine's entry."""
        if "error" not in (entry := row.setdefault(engine, {})):
            try:
                entry |= worker.call(self.options.timeout, method, *arguments)
            except WorkerError as error:
                entry["error"] = str(error)

    def race(self, worker: Worker, row: Row) -> None:
        """Steppe is checked before a peer runs, so that a peer's fault on the GPU cannot be taken for Steppe's."""
        self.step(worker, row, "steppe", "load", "steppe")
        if "error" in row["steppe"]:
            return
        with self.gpu(fcntl.LOCK_EX):
            self.step(worker, row, "steppe", "time", "steppe")
        if "error" in row["steppe"]:
            return
        self.step(worker, row, "ort", "load", "ort")
        with self.gpu(fcntl.LOCK_EX):
            self.step(worker, row, "ort", "time", "ort")
            self.step(worker, row, "torch", "time", "torch")

    def try_seed(self, worker: Worker, seed: int) -> Row:
        folder = (self.options.keep or self.scratch) / f"seed{seed}"
        row: Row = {}
        if self.prepare(worker, seed, folder, row):
            if self.options.check:
                self.step(worker, row, "steppe", "check_steppe")
            else:
                self.race(worker, row)
            if verdict(row) == "WRONG":
                self.step(worker, row, "steppe", "check_layers")
        shutil.rmtree(self.scratch / folder.name, ignore_errors=True)
        return row

    def enter(self, seed: int, row: Row) -> None:
        self.rows[seed] = row
        self.recorder.add_row(str(seed), row)
        if verdict(row) != "fine" or self.options.verbose:
            shown = (
                f"{engine} {key} {value:.3g}" if isinstance(value, float) else f"{engine} {key}: {value}"
                for engine, entry in row.items()
                for key, value in entry.items()
                if key not in ("version", "program")
            )
            program = row.get("torch", {}).get("program", "")
            print(f"seed {seed} {verdict(row)}: {program}; {'; '.join(shown)}\n", end="", flush=True)

    def work(self) -> None:
        """Tries seeds in one process for as long as that is sound."""
        worker = None
        while (seed := self.next_seed()) is not None:
            worker = worker or Worker()
            row = self.try_seed(worker, seed)
            self.enter(seed, row)
            if is_spoiled(worker, row):
                worker.close()
                worker = None
        if worker:
            worker.close()

    def run(self) -> None:
        with ThreadPoolExecutor(self.options.jobs) as threads:
            try:
                for job in [threads.submit(self.work) for _ in range(self.options.jobs)]:
                    job.result()
                # Another worker's load can add milliseconds to a time, unnoticed. Alone, a cliff is certain.
                cliffs = sorted(seed for seed, row in self.rows.items() if verdict(row) == "CLIFF")
                if cliffs and self.options.jobs > 1:
                    print(f"Timing {as_ranges(cliffs)} again, with no other worker", flush=True)
                    self.waiting = iter(cliffs)
                    threads.submit(self.work).result()
            finally:
                self.deadline = 0  # After Ctrl-C, no further seed starts.


def is_spoiled(worker: Worker, row: Row) -> bool:
    """A fault on the GPU fails every later call of its process, and a wrong kernel may have written anywhere."""
    if verdict(row) in ("FAILED", "WRONG"):
        return True
    try:
        return not worker.call(10, "is_sound")
    except WorkerError:
        return True


def main(name: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, name)
    add = parser.add_argument
    add("seeds", nargs="+", type=seed_range, metavar="SEED|FIRST-LAST")
    add("--check", action="store_true", help="check Steppe's answers only: no ONNX Runtime and no timing")
    add("--more-layers", action="store_true", help="draw from a second set of layers too: other programs")
    add("--budget", type=positive, default=math.inf, metavar="SECONDS", help="start no seed after this long")
    add("--timeout", type=positive, default=90, metavar="SECONDS", help="for one engine on one seed: %(default)s")
    add("--jobs", type=positive, default=max(zoo.cores() - 2, 1), help="seeds at a time: %(default)s")
    add("--keep", type=Path, metavar="FOLDER", help="keep each model here, with its input and expected output")
    add("--device", default="cuda", choices=["cuda", "cpu"], help="on the CPU, a seed gives another, toy program")
    add("--verbose", action="store_true", help="print the seeds that are fine too")
    record.add_options(parser)
    options = parser.parse_intermixed_args(arguments)
    suite = name + "_more" * options.more_layers + "_check" * options.check
    recorder = record.start(parser, suite, options.device, options)

    start = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        hunt = Hunt(options, recorder, Path(scratch))
        hunt.run()
    counts = tally(hunt.rows.values())
    verdicts = ", ".join(f"{count} {word}" for word, count in sorted(counts.items()))
    print(f"{len(hunt.rows)} of {len(hunt.seeds)} seeds in {time.monotonic() - start:.0f} s: {verdicts}")
    if gain := mean_gain(hunt.rows.values()):
        print(f"Against the faster peer, the geometric mean is {gain:.2f}x")
    if left := [seed for seed in hunt.seeds if seed not in hunt.rows]:
        print(f"The budget ran out before seeds {as_ranges(left)}")
    return int(bool(counts.keys() & {"FAILED", "WRONG", "CLIFF"}) or not counts["fine"])
