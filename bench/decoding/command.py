"""Decoders with seeded weights: Qwen2.5-0.5B on one token after 2,048, and SmolLM2 in a loop of 256 tokens.

The cases `smollm2_after_N` take one token after N, with a cache of 8,192 in place.
Times are milliseconds a token. The error is relative to Steppe's general kernels on dequantised weights, which are
timed too. `decode_long_context` belongs to the suite `slow`.
"""

import importlib
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import onnx

import steppe
from bench import agree, record, zoo
from bench.decoding import models
from bench.harness import command_line, open_session
from bench.models import add_option
from bench.race.engine import Binding
from examples import generate

GENERAL_KERNELS = {"STEPPE_WIDEN_WEIGHTS": "1", "STEPPE_NO_DECODING_KERNELS": "1"}
# For the roundings of float16 over thirty layers.
MOST_ERROR = 0.02
PROMPT = list(range(1, 17))

# Takes an engine's module and a session. Gives the milliseconds of a token, and outputs to compare.
Trial = Callable[[Any, Any], tuple[float, zoo.Arrays]]


def one_token(engine: Any, session: Any) -> tuple[float, zoo.Arrays]:
    return Binding(engine, session, models.qwen_feed(2048), "cuda").timed()


def token_in_place(past: int, engine: Any, session: Any) -> tuple[float, zoo.Arrays]:
    """Each run writes the same position again. The output is the logits."""
    feed = models.llama_feed(session, past, models.SMOLLM2["max_position_embeddings"])
    binding = Binding(engine, session, feed, "cuda")
    for name in list(feed)[2:]:
        binding.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), binding.inputs[name])
    milliseconds, outputs = binding.timed()
    return milliseconds, outputs[:1]


def token_loop(count: int, engine: Any, session: Any) -> tuple[float, zoo.Arrays]:
    """The second of two texts, with the host's share of each token. The outputs are those of the 100th token."""
    for _ in range(2):
        stamps = [time.perf_counter() for _ in generate.greedy_tokens(session, "cuda", PROMPT, count, engine)]
    return (stamps[-1] - stamps[0]) / (count - 1) * 1e3, session.run(None, models.llama_feed(session, 99, 99))


CASES: dict[str, tuple[Callable[[], onnx.ModelProto], Trial]] = {
    "qwen_fp16": (partial(models.qwen, False), one_token),
    "qwen_int4": (partial(models.qwen, True), one_token),
    "smollm2_fp16": (partial(models.llama, models.SMOLLM2, False), partial(token_loop, 256)),
    "smollm2_int4": (partial(models.llama, models.SMOLLM2, True), partial(token_loop, 256)),
    **{
        f"smollm2_after_{past}": (partial(models.llama, models.SMOLLM2, True), partial(token_in_place, past))
        for past in (127, 2047, 8191)
    },
    "toy": (partial(models.llama, models.TOY, True), partial(token_loop, 8)),
}


def measure(folder: Path, trial: Trial, peers: list[str], trace: Path | None) -> dict[str, float]:
    session = open_session(folder, "cuda", "tf32")
    milliseconds, outputs = trial(steppe, session)
    figures = {
        "Steppe, ms": milliseconds,
        "Weights over file": session.stats()["weight_bytes"] / (folder / "model.onnx").stat().st_size,
    }
    if "general" in peers:
        with mock.patch.dict(os.environ, GENERAL_KERNELS):
            figures["General kernels, ms"], expected = trial(steppe, open_session(folder, "cuda", "tf32"))
        figures["Error"] = agree.relative_error(outputs, expected)
    if "ort" in peers:
        peer = importlib.import_module("bench.race.ort_engine").open_on_gpu(folder / "model.onnx", "tf32", {})
        figures["ONNX Runtime, ms"], _ = trial(importlib.import_module("onnxruntime"), peer)
    if trace:
        with mock.patch.dict(os.environ, STEPPE_TRACE=str(trace)):
            is_loop = isinstance(trial, partial) and trial.func is token_loop
            (partial(token_loop, 2) if is_loop else trial)(steppe, open_session(folder, "cuda", "tf32"))
    return figures


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all but the toy")
    parser.add_argument("--peers", nargs="*", default=["general"], choices=["general", "ort"])
    parser.add_argument("--traces", type=Path, metavar="FOLDER", help="write each case's table of launches here")
    add_option(parser, suite)
    record.add_options(parser)
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {', '.join(sorted(unknown))}")
    recorder = record.start(parser, suite, "cuda", options)
    if options.traces:
        options.traces.mkdir(parents=True, exist_ok=True)
    is_wrong = False
    for name in options.cases or [name for name in CASES if name != "toy"]:
        make, trial = CASES[name]
        folder = options.models / name
        if not (folder / "model.onnx").exists():
            folder.mkdir(parents=True, exist_ok=True)
            record.write_whole(folder / "model.onnx", make().SerializeToString())
        figures = measure(folder, trial, options.peers, options.traces and options.traces / f"{name}.tsv")
        recorder.add_measure(name, figures)
        is_wrong |= not figures.get("Error", 0) <= MOST_ERROR
    return int(is_wrong)
