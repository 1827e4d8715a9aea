"""Every tile of the mma.sync kernels, forced in turn, in float16. Rates are in TFLOP/s, and * marks the model's choice.

The shapes are those of the suites `products` and `attention`, and some convolutions of ResNet-50 at batch 256. A tile
is M x N / warps. Each kernel runs alone, so the rates leave out the launch.
"""

import math
import os
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import onnx.parser
from onnx import numpy_helper

import steppe
from bench import zoo
from bench.harness import PORTABLE, command_line
from bench.measures import attention, products, sweeps

# The picture's side, channels, outputs and taps.
CONVOLUTIONS = [
    (56, 64, 64, 3),
    (56, 64, 256, 1),
    (28, 128, 128, 3),
    (14, 256, 256, 3),
    (14, 1024, 256, 1),
    (7, 512, 512, 3),
]
BATCH = 256
KINDS = ["products", "convolutions", "attention"]
Case = tuple[str, bytes, zoo.Feed, float]  # The label, the model, its inputs and its operations.


def noise(*shape: int) -> np.ndarray:
    """A short period is quick to make, and draws as much power."""
    return np.resize(np.random.default_rng(0).standard_normal(100_003).astype(np.float16), shape)


def convolution(shape: tuple[int, ...], weight: np.ndarray) -> bytes:
    """With the channels last, as between a network's layers."""
    padding = weight.shape[-1] // 2
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (float16{list(shape)} x) => (y) {{
            planes = Transpose<perm=[0,3,1,2]>(x)  sums = Conv<pads={[padding] * 4}>(planes, w)
            positive = Relu(sums)  y = Transpose<perm=[0,2,3,1]>(positive) }}""")
    model.graph.initializer.append(numpy_helper.from_array(weight, "w"))
    return model.SerializeToString()


def cases(kind: str, toy: bool) -> Iterator[Case]:
    if kind == "products":
        for m, n, k in [(40, 64, 512)] if toy else products.SHAPES:
            yield f"{m} x {n} x {k}", products.chain(m, noise(k, n), 1), {"x": noise(m, k)}, 2 * m * n * k
    elif kind == "convolutions":
        for side, channels, outputs, taps in [(5, 8, 16, 3)] if toy else CONVOLUTIONS:
            x, weight = noise(1 if toy else BATCH, side, side, channels), noise(outputs, channels, taps, taps)
            label = f"{side} x {side}, {channels} to {outputs}, {taps} x {taps}"
            yield label, convolution(x.shape, weight), {"x": x}, 2 * x.size * outputs * taps**2
    else:
        for batch, heads, length, size, mask in [(1, 1, 70, 16, "none")] if toy else attention.SHAPES:
            if mask == "none" and size <= 128:
                feed = dict.fromkeys(["q0", "k", "v"], noise(batch, heads, length, size))
                work = 4 * math.prod((batch, heads, length, length, size))
                yield f"{batch} x {heads} x {length} x {size}", attention.chain(1, heads, size, None), feed, work


def main(suite: str, arguments: list[str]) -> int:
    parser = command_line(__doc__, suite)
    parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
    parser.add_argument("--toy", action="store_true", help="one small shape of each kind, to try it on the emulator")
    options = parser.parse_args(arguments)
    with mock.patch.dict(os.environ, PORTABLE):
        for kind in options.kinds:
            for label, model, feed, work in cases(kind, options.toy):
                open_session = partial(steppe.InferenceSession, model, providers=["CUDAExecutionProvider"])
                (problem, chosen), _ = sweeps.kernel_times(sweeps.unforced(open_session, feed))[0]
                times = sweeps.sweep(open_session, feed)[problem]
                rates = (
                    f"{'*' * (schedule == chosen)}{schedule.removesuffix(', split-K 1')}: {work / time / 1e6:.0f}"
                    for schedule, time in sorted(times.items(), key=lambda item: item[1])
                )
                print(f"{label}:  {';  '.join(rates)}", flush=True)
    return 0
