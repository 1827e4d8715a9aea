"""Measures what a call from Python adds to the time of the same call in C++. The target is under 30 microseconds.

The model is one Add of two small inputs, so that the GPU's own time hides nothing. `steppe bench` gives the C++ time.
The two take turns, and each figure is the least of the rounds' medians. PyTorch and CuPy are timed if they are there.
"""

import importlib
import importlib.util
import json
import os
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser

import steppe
from bench import record
from bench.harness import Call, command_line, once, open_session, positive

TARGET_MICROSECONDS = 30
MODEL = """<ir_version: 10, opset_import: ["" : 21]>
g (float[4,256] a, float[4,256] b) => (float[4,256] sum) { sum = Add(a, b) }"""


def bound(session: Any, inputs: dict[str, Any], output: Any) -> Call:
    binding = session.io_binding()
    for name, tensor in inputs.items():
        binding.bind_ortvalue_input(name, tensor)
    binding.bind_ortvalue_output("sum", output)
    return partial(session.run_with_iobinding, binding)


def calls(session: Any, device: str) -> dict[str, tuple[str, Call]]:
    """For each way to call, which of the C++ times it is set against, and the call."""
    arrays = {name: np.ones((4, 256), np.float32) for name in ("a", "b")}
    values = {name: steppe.OrtValue.ortvalue_from_numpy(array, device) for name, array in arrays.items()}
    room = steppe.OrtValue.ortvalue_from_shape_and_type((4, 256), np.float32, device)
    found: dict[str, tuple[str, Call]] = {
        "run, NumPy": ("with_copies", partial(session.run, None, arrays)),
        "run_on_device, OrtValue": ("without_copies", partial(session.run_on_device, None, values)),
        "bound, OrtValue": ("without_copies", bound(session, values, room)),
    }
    for name in ("torch", "cupy") if device == "cuda" else ("torch",):
        if importlib.util.find_spec(name) is None:
            continue
        take = importlib.import_module(name).from_dlpack
        tensors = {key: take(value) for key, value in values.items()}
        shared = {key: steppe.OrtValue.from_dlpack(tensor) for key, tensor in tensors.items()}
        found[f"run_on_device, {name}"] = "without_copies", partial(session.run_on_device, None, tensors)
        found[f"bound, {name}"] = "without_copies", bound(session, shared, steppe.OrtValue.from_dlpack(take(room)))
    return found


def native_medians(program: str, folder: Path, device: str) -> dict[str, float]:
    command = [program, "bench", str(folder / "model.onnx"), "--device", device, "--seconds", "0.2", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {way: report[way]["median_ms"] * 1e3 for way in ("with_copies", "without_copies")}


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--program", default=os.environ.get("STEPPE_PROGRAM", "build/bin/steppe"))
    parser.add_argument("--rounds", type=positive, default=3)
    record.add_options(parser)
    args = parser.parse_args(arguments)
    if not Path(args.program).is_file():
        parser.error(f"there is no program {args.program}")
    recorder = record.start(parser, suite, args.device, args)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(onnx.parser.parse_model(MODEL), folder / "model.onnx")
        ways = calls(open_session(folder, args.device, "tf32"), args.device)
        native, python = [], []
        for _ in range(args.rounds):
            native.append(native_medians(args.program, folder, args.device))
            python.append({way: statistics.median(once(call) for _ in range(5000)) for way, (_, call) in ways.items()})
    worst = 0.0
    for way, (counterpart, _) in ways.items():
        theirs, ours = min(one[counterpart] for one in native), min(one[way] for one in python) * 1e3
        recorder.add_measure(way, {"C++, µs": theirs, "Python, µs": ours, "Added, µs": ours - theirs})
        worst = max(worst, ours - theirs)
    return int(worst >= TARGET_MICROSECONDS)
