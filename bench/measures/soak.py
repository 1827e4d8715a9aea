"""Checks that many changing shapes neither grow memory nor change a bit of any answer.

Three fresh processes. The first fills the kernel cache, so that the compiler's memory stays out of the
others, and runs a few shapes at first sight and on replay. The second runs the largest shape alone, and
the third makes the calls with random shapes; their peaks may differ by 1.25x. Then both run the first
one's shapes, and every answer must have the same bits. Nothing else should use the GPU meanwhile.
"""

import hashlib
import resource
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any

from bench import models, record
from bench.driver import Driver
from bench.harness import PRECISIONS, command_line, in_fresh_process, open_session, positive
from bench.workloads.shapes import FAMILIES, Shape

ALLOWED_GROWTH = 1.25
PROBES = 8  # Shapes whose answers are compared bit by bit.
REPLAYS = 5

Digests = set[tuple[Shape, str]]


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def digests(session: Any, name: str, runs: int) -> Digests:
    found: Digests = set()
    for shape in FAMILIES[name].draw(PROBES, seed=1):
        feed = FAMILIES[name].feed(*shape)
        for _ in range(runs):
            digest = hashlib.sha256()
            for output in session.run(None, feed):
                digest.update(output)
            found.add((shape, digest.hexdigest()))
            time.sleep(0.005)  # A recurring shape's CUDA graph is built in the background.
    return found


def first_sight_and_replay(folder: Path, device: str, precision: str) -> Digests:
    return digests(open_session(folder, device, precision), folder.name, 1 + REPLAYS)


def soak(folder: Path, device: str, precision: str, shapes: list[Shape]) -> tuple[dict[str, float], Digests]:
    """The peak bytes in use between calls on `shapes`, and then the probes' answers."""
    gauges: dict[str, Callable[[], int]] = {"host": resident_bytes}
    if device == "cuda":
        driver = Driver()
        context = driver.used_bytes()
        gauges |= {"GPU": driver.used_bytes, "GPU beyond the driver's context": lambda: driver.used_bytes() - context}
    session = open_session(folder, device, precision)
    peaks = dict.fromkeys(gauges, 0.0)
    for shape in shapes:
        outputs = session.run(None, FAMILIES[folder.name].feed(*shape))
        peaks = {key: max(peaks[key], gauge()) for key, gauge in gauges.items()}
        del outputs
    return peaks, digests(session, folder.name, 1)


def check(folder: Path, device: str, precision: str, calls: int, recorder: record.Recorder) -> bool:
    label, family, job = f"{folder.name} {precision}", FAMILIES[folder.name], (folder, device, precision)
    answers = in_fresh_process(first_sight_and_replay, *job)
    alone, answers_alone = in_fresh_process(soak, *job, [family.largest] * 2 * REPLAYS)
    mixed, answers_mixed = in_fresh_process(soak, *job, family.draw(calls, seed=0))
    growths = {key: mixed[key] / alone[key] for key in alone}
    for key, growth in growths.items():
        sizes = {"Largest shape alone, MiB": alone[key] / 2**20, f"{calls:,} random shapes, MiB": mixed[key] / 2**20}
        recorder.add_measure(f"{label}, {key}", sizes | {"Ratio": growth})
    same = len(answers) == len(dict(answers)) and answers == answers_alone == answers_mixed
    recorder.add_measure(
        label, {"Bits at first sight, on replay and in new processes": "same" if same else "DIFFERENT"}
    )
    return same and max(growths.values()) <= ALLOWED_GROWTH


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("names", nargs="*", default=list(FAMILIES))
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    parser.add_argument("--calls", type=positive, default=2000)
    models.add_option(parser)
    record.add_options(parser)
    args = parser.parse_intermixed_args(arguments)
    if unknown := set(args.names) - set(FAMILIES):
        parser.error(f"cannot run {', '.join(unknown)}: choose from {', '.join(FAMILIES)}")
    recorder = record.start(parser, suite, args.device, args)
    models.need_workloads(parser, args.models, args.names)
    jobs = product(args.names, args.precisions)
    right = [check(args.models / name, args.device, precision, args.calls, recorder) for name, precision in jobs]
    return int(not all(right))
