"""Times Steppe beside ONNX Runtime's CUDA provider on the model folders under MODELS.

    python -m bench.scoreboard MODELS [NAME[/CASE]...] [--engines ort steppe] [--precisions tf32 fp16] [--json FILE]

Each figure is a median of wall-clock milliseconds per call, waited for. `host` is NumPy in, NumPy
out; `device` leaves inputs and outputs on the GPU. ONNX Runtime gets the best of its settings,
figure by figure, and a converted model for fp16. In the case `series`, `new` and `again` are the
mean `host` time over a series of input shapes, at first sight and in a later round. `off` is the
distance from the CPU's outputs; past the accuracy table, Steppe's row is WRONG, gets no ratio and
makes the exit status 1. Without the `ort` engine, ratios are against figures recorded on an H200
and marked ~: a guide, not a result.
"""

import json
import signal
import statistics
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import onnx

from bench import agree, zoo
from bench.agree import Board, Figures
from bench.harness import (
    PERIOD,
    PRECISIONS,
    Call,
    command_line,
    fresh_worker,
    once,
    open_session,
    steady,
    wait_until_idle,
)

Rows = dict[str, Figures]  # By case.
Trial = Callable[[], Rows]

TUNED = {"cudnn_conv_algo_search": "HEURISTIC", "prefer_nhwc": "1"}
ORT_SETTINGS = [{}, TUNED, TUNED | {"fuse_conv_bias": "1"}]
SERIES: dict[str, list[tuple[int, ...]]] = {
    "ocr_rec": [(batch, 3, 48, width) for batch in (1, 2, 4, 8) for width in (90, 168, 328, 472)],
    "faster_rcnn": [(3, 600, width) for width in (420, 500, 560, 680, 740, 860, 930, 990)],
}
SERIES_SETTINGS = {"cudnn_conv_algo_search": "DEFAULT"}  # When shapes change, HEURISTIC is 2-3x slower still.
UNCAPTURABLE = {"If", "Loop", "NonZero", "NonMaxSuppression"}  # Capturing these fails, or replays garbage.


@dataclass
class Job:
    """Some cases of one model, in one precision."""

    folder: Path
    precision: str
    cases: list[Path]
    series: bool
    captures: bool = True
    period: float = PERIOD


class Ort:
    def __init__(self, job: Job, settings: dict[str, str]) -> None:
        from bench.peers.ort_cuda import OrtCuda

        settings = settings | {"use_tf32": str(int(job.precision != "fp32"))}
        self.session = OrtCuda(self.model(job), settings)

    @staticmethod
    def model(job: Job) -> Path:
        return job.folder / ("model_fp16.onnx" if job.precision == "fp16" else "model.onnx")

    def host(self, feed: zoo.Feed) -> Call:
        self.session.feed(feed)
        return self.session.run_to_host

    def device(self, feed: zoo.Feed) -> Call:
        self.session.feed(feed, on_device=True)
        return self.session.run_on_device

    def answers(self, feed: zoo.Feed) -> list[zoo.Arrays]:
        self.host(feed)()
        return [self.session.outputs()]


class Steppe:
    def __init__(self, job: Job) -> None:
        self.session = open_session(job.folder, "cuda", job.precision)

    def host(self, feed: zoo.Feed) -> Call:
        return lambda: self.session.run(None, feed)

    def device(self, feed: zoo.Feed) -> Call:
        from steppe import OrtValue

        binding = self.binding = self.session.io_binding()
        for name, array in feed.items():
            binding.bind_ortvalue_input(name, OrtValue.ortvalue_from_numpy(array, "cuda", 0))
        for output in self.session.get_outputs():
            binding.bind_output(output.name, "cuda")
        return lambda: self.session.run_with_iobinding(binding)

    def answers(self, feed: zoo.Feed) -> list[zoo.Arrays]:
        """The outputs of a replay by each of the two timed ways."""
        run = self.device(feed)
        for _ in range(3):
            run()
        return [self.binding.copy_outputs_to_cpu(), self.session.run(None, feed)]


def off(engine: Ort | Steppe, job: Job, feed: zoo.Feed, expected: zoo.Arrays) -> float:
    return max(agree.distance(job.folder.name, job.precision, got, expected) for got in engine.answers(feed))


def measure(engine: Ort | Steppe, job: Job) -> Rows:
    rows: Rows = {}
    for case in job.cases:
        feed, expected = zoo.inputs(case), zoo.expected(case)
        rows[case.name] = {
            "host": steady(engine.host(feed), job.period),
            "device": steady(engine.device(feed), job.period),
        }
        if expected:
            rows[case.name]["off"] = off(engine, job, feed, expected)
    return rows


def measure_series(engine: Ort | Steppe, job: Job, rounds: int) -> Rows:
    """One call on the largest case comes first, so start-up is left out and every shape of the series is new."""
    largest = max(zoo.cases(job.folder), key=lambda case: (case / "input_0.pb").stat().st_size)
    ((name, sample),) = zoo.inputs(largest).items()
    engine.host({name: sample})()
    feeds = [
        {name: sample[np.ix_(*(np.arange(wanted) % held for wanted, held in zip(shape, sample.shape, strict=True)))]}
        for shape in SERIES[job.folder.name]
    ]
    means = [statistics.mean(once(engine.host(feed)) for feed in feeds) for _ in range(rounds)]
    figures = {"new": means[0], "again": means[-1]}
    if isinstance(engine, Steppe):  # Never beside Ort: two builds of ONNX Runtime crash in one process.
        expected = zoo.reference_session(job.folder / "model.onnx", zoo.cores()).run(None, feeds[5])
        figures["off"] = off(engine, job, feeds[5], expected)
    return {"series": figures}


def steppe_trials(job: Job) -> Iterator[Trial]:
    if job.cases:
        yield partial(measure, Steppe(job), job)
    if job.series:
        yield partial(measure_series, Steppe(job), job, 5)


def ort_trials(job: Job) -> Iterator[Trial]:
    def direct(settings: dict[str, str]) -> Trial:
        engine = Ort(job, settings)
        engine.host(zoo.inputs(job.cases[0]))()
        return partial(measure, engine, job)

    def captured(case: Path, settings: dict[str, str]) -> Trial:  # A captured graph serves one shape.
        run = Ort(job, settings | {"enable_cuda_graph": "1"}).device(zoo.inputs(case))
        run()
        return lambda: {case.name: {"device": steady(run, job.period)}}

    if not Ort.model(job).exists():
        return
    makers = [partial(direct, settings) for settings in ORT_SETTINGS if job.cases]
    if job.captures and not UNCAPTURABLE & {node.op_type for node in onnx.load(job.folder / "model.onnx").graph.node}:
        makers += [partial(captured, case, settings) for case, settings in product(job.cases, ORT_SETTINGS)]
    for make in makers:
        with failed_settings_skipped(job):
            yield make()
    if job.series:
        yield partial(measure_series, Ort(job, SERIES_SETTINGS), job, 2)


@contextmanager
def failed_settings_skipped(job: Job) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "graph capture" not in str(error):
            print(f"  {job.folder.name} {job.precision}: a setting failed: {str(error)[:140]}", file=sys.stderr)


loaded_trials: list[Trial] = []  # A worker's own.


def load(engine: str, job: Job) -> None:
    signal.alarm(300)  # A hang, like a crash, costs one row and not the table.
    loaded_trials.extend(steppe_trials(job) if engine == "steppe" else ort_trials(job))
    signal.alarm(0)


def run_trials(engine: str, job: Job) -> Rows:
    signal.alarm(150)
    best: Rows = {}
    for trial in loaded_trials:
        with failed_settings_skipped(job) if engine == "ort" else nullcontext():
            for case, figures in trial().items():
                known = best.setdefault(case, {})
                known |= {key: min(value, known.get(key, value)) for key, value in figures.items()}
    wait_until_idle()
    signal.alarm(0)
    return best


def race_together(entrants: list[tuple[str, Job]], board: Board) -> bool:
    """Each loads in a process of its own, all at once. Then each is timed while the others are idle."""
    with ExitStack() as stack:
        workers = [stack.enter_context(fresh_worker()) for _ in entrants]
        loads = [worker.submit(load, *entrant) for worker, entrant in zip(workers, entrants, strict=True)]
        wait(loads)
        right = True
        for worker, loading, (engine, job) in zip(workers, loads, entrants, strict=True):
            try:
                loading.result()
                right &= enter_rows(engine, job, worker.submit(run_trials, engine, job).result(), board)
            except Exception as error:
                print(f"{job.folder.name} {job.precision} {engine}: FAILED: {error!r}", flush=True)
                right = False
        for worker in workers:
            worker.shutdown(wait=False)
    return right


def describe(figures: Figures, peers: dict[str, Figures]) -> str:
    """Each figure, with how many times faster it is than each peer's."""

    def gains(key: str) -> str:
        ratios = [f"{peer[key] / figures[key]:.2f}x {name}" for name, peer in peers.items() if key in peer]
        return f" ({', '.join(ratios)})" if ratios else ""

    return "  ".join(f"{key} {value:.3g}{gains(key) if key != 'off' else ''}" for key, value in figures.items())


def enter_rows(engine: str, job: Job, rows: Rows, board: Board) -> bool:
    """Prints the job's rows, and adds the right ones to the board. Returns whether all were right."""
    right = True
    for case, figures in rows.items():
        label = f"{job.folder.name}/{case} {job.precision}"
        row = board.setdefault(label, {})
        if engine == "steppe" and figures.get("off", 0) > agree.allowed(job.folder.name, job.precision):
            right = False
            print(f"{label} steppe: WRONG: {describe(figures, {})}", flush=True)
            continue
        peers = dict(row) if engine == "steppe" else {}
        if engine == "steppe" and "ort" not in peers and label in agree.recorded():
            peers["~ort"] = agree.recorded()[label]["ort"]
        print(f"{label} {engine}: {describe(figures, peers)}", flush=True)
        row[engine] = figures
    return right


def choose_cases(models: Path, targets: list[str]) -> dict[str, list[str]]:
    """The names of the cases to run, by model."""
    chosen: dict[str, list[str]] = {}
    for target in targets:
        name, _, case = target.partition("/")
        known = [path.name for path in zoo.cases(models / name)]
        if not known:
            raise ValueError(f"{models / name} has no cases")
        known += ["series"] * (name in SERIES)
        if case and case not in known:
            raise ValueError(f"{name} has no case {case}, only {', '.join(known)}")
        chosen.setdefault(name, []).extend([case] if case else known)
    if not chosen:
        raise ValueError(f"there are no models under {models}")
    return chosen


def main() -> int:
    parser = command_line(__doc__)
    parser.add_argument("models", type=Path)
    parser.add_argument("targets", nargs="*", metavar="NAME[/CASE]")
    parser.add_argument("--engines", nargs="+", default=["ort", "steppe"], choices=["ort", "steppe"])
    parser.add_argument("--precisions", nargs="+", default=["tf32", "fp16"], choices=PRECISIONS)
    parser.add_argument("--peers", type=Path, help="give ratios against this --json file of torch_peer or a peer's run")
    parser.add_argument("--together", type=int, default=1, help="sessions to load at once, given the GPU memory")
    parser.add_argument("--no-capture", action="store_true", help="skip ONNX Runtime's graphs, if only `host` matters")
    parser.add_argument("--milliseconds", type=float, default=PERIOD, help="how long to time each figure for")
    parser.add_argument("--json", type=Path)
    args = parser.parse_intermixed_args()
    try:
        chosen = choose_cases(args.models, args.targets or zoo.models(args.models))
    except ValueError as error:
        parser.error(str(error))

    board: Board = json.loads(args.peers.read_text()) if args.peers else {}
    entrants = []
    for (name, cases), precision, engine in product(chosen.items(), args.precisions, sorted(args.engines)):
        folder = args.models / name
        runs = [folder / case for case in cases if case != "series"]
        entrants.append(
            (engine, Job(folder, precision, runs, "series" in cases, not args.no_capture, args.milliseconds))
        )
    right = True
    for first in range(0, len(entrants), args.together):
        right &= race_together(entrants[first : first + args.together], board)
        if args.json:
            args.json.write_text(json.dumps(board, indent=1))
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
