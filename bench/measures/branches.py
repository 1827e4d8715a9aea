"""Times the `branch` workload beside the two ResNets that its If chooses between, with the data on the device."""

from pathlib import Path

import steppe
from bench import models, record, zoo
from bench.harness import PRECISIONS, Call, command_line, open_session, steady
from bench.race.engine import Binding


def calls_of(folder: Path, device: str, precision: str, *cases: str) -> list[Call]:
    session = open_session(folder, device, precision)
    return [Binding(steppe, session, zoo.inputs(folder / case), device).run for case in cases]


def compare_branches(root: Path, device: str, precision: str, recorder: record.Recorder) -> None:
    small, large = calls_of(root / "branch", device, precision, "small", "large")
    alone = [steady(calls_of(root / name, device, precision, "b1")[0]) for name in ("resnet18", "resnet101")]
    ways: dict[str, tuple[Call, float]] = {
        "ResNet-18": (small, alone[0]),
        "ResNet-101": (large, alone[1]),
        "Both in turn": (lambda: (small(), large()), sum(alone)),
    }
    for label, (call, without) in ways.items():
        within = steady(call)
        figures = {"In the If, ms": within, "Alone, ms": without, "Added, µs": (within - without) * 1e3}
        recorder.add_measure(f"{label}, {precision}", figures)


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--precisions", nargs="+", default=["tf32"], choices=PRECISIONS)
    models.add_option(parser)
    record.add_options(parser)
    options = parser.parse_args(arguments)
    recorder = record.start(parser, suite, options.device, options)
    models.need_workloads(parser, options.models, ["branch", "resnet18", "resnet101"])
    for precision in options.precisions:
        compare_branches(options.models, options.device, precision, recorder)
    return 0
