"""Looks for races in the host code with ThreadSanitizer: python tests/races/run.py [TURNS].

Needs a build, for its emulated GPU. The engine is built again in build-tsan/, which takes minutes the first time.
"""

import argparse
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

ROOT = Path(__file__).resolve().parents[2]
FOLDER = ROOT / "build-tsan"
Feed = dict[str, object]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def models() -> Iterator[tuple[str, str, list[Feed]]]:
    """Each is named after what it brings into play, and has a graph and feeds."""
    yield (
        "matrices",
        """(float[N,2,H,4] x) => (float[] y) <int64[4] s = {4,2,3,3}, int64[2] t = {4,4}> {
            w = ConstantOfShape <value = float[1] {0.5}> (s)  v = ConstantOfShape <value = float[1] {2}> (t)
            a = Conv <pads = [1,1,1,1]> (x, w)  b = MatMul (a, v)  y = Softmax (b) }""",
        [{"x": noise(1 + index % 2, 2, 1 + index, 4)} for index in range(4)],
    )
    yield (
        "graph_cache",
        "(float[N] x) => (float[] y) { y = Neg (x) }",
        [{"x": noise(length)} for length in range(40)],
    )
    yield (
        "copies_and_pools",
        """(float[N] x) => (float[] y) <int64[1] start = {0}, int64[1] end = {9999999}, int64[1] step = {16}> {
            a = Slice (x, start, end, start, step)  y = Exp (a) }""",
        [{"x": noise(length)} for length in (9, 300_000, 700_000)],
    )
    yield (
        "plan_cache",
        "(float[2,3,2] x, int64[1] axes) => (float[] y) { y = ReduceSum (x, axes) }",
        [{"x": noise(2, 3, 2), "axes": [axis]} for axis in range(-3, 3)],
    )
    yield (
        "branches_and_counts",
        """(float[N] x) => (float[] y) <float zero = {0}> {
            total = ReduceSum <keepdims = 0> (x)  positive = Greater (total, zero)
            y = If (positive) <
                then_branch = a () => (float[] p) { above = Greater (x, zero)  p = Compress (x, above) },
                else_branch = b () => (float[] q) { q = Neg (x) }> }""",
        [{"x": noise(length) + shift} for length in (20, 33) for shift in (-1, 1)],
    )
    yield (
        "loops",
        """(float[N,9] x, int64 trips) => (float[] y) <int64[1] k = {2}> {
            best, places = TopK (x, k)
            y = Loop (trips, "", best) <body = b (int64 i, bool c, float[] s) => (bool d, float[] t) {
                d = Identity (c)  t = Concat <axis = 0> (s, best) }> }""",
        [{"x": noise(3, 9), "trips": trips} for trips in (0, 2, 5)],
    )
    chain = "  ".join(f"x{i + 1} = Softmax <axis = {i % 2}> (x{i})" for i in range(150))
    yield (
        "launch_thread",
        f"(float[N,4] x0, int64[M] i) => (float[] y) {{ {chain}  y = Gather (x150, i) }}",
        [{"x0": noise(length, 4), "i": [0, 4]} for length in range(3, 12)],
    )
    yield (
        "faults",
        "(float[N] x, int64[M] i) => (float[] y) { y = Gather (x, i) }",
        [{"x": noise(5), "i": [0, index]} for index in (1, 4, 5)],
    )


def write_models(root: Path) -> None:
    shutil.rmtree(root, ignore_errors=True)
    for name, graph, feeds in models():
        (root / name).mkdir(parents=True)
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> g {graph}')
        onnx.save(model, root / name / "model.onnx")
        for index, feed in enumerate(feeds):
            np.savez(root / name / f"{index}.npz", **feed)


def build() -> Path:
    if not (FOLDER / "build.ninja").exists():
        flags = ["-DCMAKE_BUILD_TYPE=Tsan", "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=thread"]
        options = ["-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}", *flags]
        subprocess.run(["cmake", "-S", ROOT, "-B", FOLDER, *options], check=True)
    subprocess.run(["cmake", "--build", FOLDER, "--target", "stress_threads"], check=True)
    return FOLDER / "tests" / "stress_threads"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("turns", type=int, nargs="?", default=100, help="for each thread, model and device")
    turns = parser.parse_args().turns
    write_models(FOLDER / "models")
    emulator = str(ROOT / "build" / "tests" / "libsteppe_host_gpu.so")
    settings = {"STEPPE_CUDA_DRIVER": emulator, "STEPPE_NVRTC": emulator, "STEPPE_HOST_GPU": "sm_90"}
    settings |= {"STEPPE_CACHE_DIR": str(FOLDER / "kernels"), "OMP_WAIT_POLICY": "passive"}
    command = [build(), FOLDER / "models", str(turns)]
    return subprocess.run(command, env=os.environ | settings, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
