"""Times models in int8 and fp8 beside their float files, both in Steppe, with inputs and outputs on the GPU.

A batch repeats two samples. An error is the distance from the float file's answers in ONNX Runtime's CPU provider, and
may be 1.25 times that provider's own on the quantised file. The fp8 files need torch, timm and transformers.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import steppe
from bench import agree, models, record, zoo
from bench.harness import PORTABLE, command_line, in_fresh_process, open_session
from bench.race.engine import Binding

MOST_ERROR_RATIO = 1.25


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    precision: str = "fp16"  # Of the float file, and of what stays in floats in the other.
    environment: dict[str, str] = field(default_factory=dict)


CASES = {
    "resnet50_qdq": Case("resnet50_qdq", 256),
    "resnet50_qdq_portable": Case("resnet50_qdq", 256, environment=PORTABLE),
    "bert_base_qdq": Case("bert_base_qdq", 8),
    "vit_base_fp8": Case("vit_base_fp8", 64),
    "bert_large_fp8": Case("bert_large_fp8", 16),
    **{
        f"{model}_b{batch}": Case(model, batch, "tf32")
        for model in ("bert_base_dynamic", "resnet18_dynamic")
        for batch in (1, 32)
    },
}


def compile_ahead(folder: Path, case: Case) -> None:
    os.environ.update(case.environment)
    open_session(folder, "cuda", case.precision)


def run(folder: Path, case: Case, feed: zoo.Feed, trace: Path | None) -> tuple[float, zoo.Arrays]:
    """The milliseconds of a run, and its outputs."""
    with mock.patch.dict(os.environ, case.environment):
        if trace:
            with mock.patch.dict(os.environ, STEPPE_TRACE=str(trace)):
                traced = Binding(steppe, open_session(folder, "cuda", case.precision), feed, "cuda")
                for _ in range(3):
                    traced.run()
                del traced
        return Binding(steppe, open_session(folder, "cuda", case.precision), feed, "cuda").timed()


def measure(folder: Path, name: str, batch: int, traces: Path | None) -> dict[str, float | str]:
    case, samples = CASES[name], folder / str(min(batch, 2))

    def repeated(stem: str) -> zoo.Feed:
        return {key: np.resize(x, (batch, *x.shape[1:])) for key, x in zoo.read_tensors(samples, stem).items()}

    feed, expected = repeated("input"), list(repeated("float").values())
    milliseconds, outputs = run(folder, case, feed, traces and traces / f"{name}.tsv")
    baseline, _ = run(folder / "float", case, feed, traces and traces / f"{name}_float.tsv")
    return {
        "Precision": case.precision,
        "Quantised, ms": milliseconds,
        "Float file, ms": baseline,
        "Times faster": baseline / milliseconds,
        "Error": agree.relative_error(outputs, expected),
        "ONNX Runtime's error": agree.relative_error(list(repeated("output").values()), expected),
    }


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    parser.add_argument("--prepare", action="store_true", help="only write the files and fill the kernel cache")
    parser.add_argument("--toy", action="store_true", help="batches of two at most, and fp8 models of one layer")
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="write each case's tables of launches here")
    models.add_option(parser, suite)
    record.add_options(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    recorder = record.start(parser, f"{suite}_toy" if options.toy else suite, "cuda", options)
    root = options.models / "toy" if options.toy else options.models
    cases = {name: CASES[name] for name in options.cases or CASES}
    failed = models.write_missing(models.SETS[suite], root, {case.model for case in cases.values()}, options.toy)
    cases = {name: case for name, case in cases.items() if case.model not in failed}
    if options.prepare:
        jobs = [(root / case.model / part, case) for case in cases.values() for part in ("", "float")]
        with ThreadPoolExecutor(zoo.cores()) as pool:
            list(pool.map(lambda job: in_fresh_process(compile_ahead, *job), jobs))
        return int(bool(failed))
    if options.traces:
        options.traces.mkdir(parents=True, exist_ok=True)
    for name, case in cases.items():
        batch = min(case.batch, 2) if options.toy else case.batch
        try:
            figures = in_fresh_process(measure, root / case.model, name, batch, options.traces)
        except RuntimeError as error:
            print(f"{name}: FAILED: {error}", flush=True)
            failed.append(name)
            continue
        recorder.add_measure(name, figures)
        if not float(figures["Error"]) <= MOST_ERROR_RATIO * float(figures["ONNX Runtime's error"]):
            print(f"{name}: WRONG", flush=True)
            failed.append(name)
    return int(bool(failed))
