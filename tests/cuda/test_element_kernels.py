"""Element kernels whose threads take strips: windows, planar tensors, transpositions and samples."""

import numpy as np
import pytest

import steppe
from operator_cases import i64, is_emulated, model_of, noise, op
from support import check

PLANES = op("Transpose", "last", perm=[0, 3, 1, 2])
GRID = op("Transpose", op("Tanh", op("Slice", "first", i64([0]), i64([2]), i64([1]))), perm=[0, 2, 3, 1])
LARGE = {"kernel_shape": [9, 11], "pads": [4, 5, 3, 5]}
# Input "first" has 10 channels first, and "last" has 24 last.
CASES = {
    "a planar pool": op("MaxPool", "first", kernel_shape=[3, 2], strides=[2, 1], pads=[1, 0, 1, 1]),
    "a planar pool by axes": op("AveragePool", "first", strides=[2, 3], **LARGE),
    "a pool by axes": op("MaxPool", PLANES, **LARGE),
    "a planar window in a loop": op("Conv", "first", noise(10, 1, 9, 11) / 10, group=10, **LARGE),
    "a window in a loop": op("Conv", PLANES, noise(24, 1, 9, 11) / 10, group=24, **LARGE),
    "a mirrored border": op("Pad", "first", i64([0, 0, 1, 2, 0, 0, 2, 1]), mode="reflect"),
    "a border across layouts": op("Pad", PLANES, i64([0, 0, 1, 2, 0, 0, 2, 1])),
    "samples": op("GridSample", "first", GRID),
    "samples as tokens": op("Transpose", op("GridSample", "first", GRID), perm=[0, 2, 3, 1]),
    "a window over transposed planes": op(
        "Conv", op("Transpose", "first", perm=[0, 1, 3, 2]), noise(10, 1, 3, 5), group=10, pads=[1, 2, 0, 2]
    ),
    "a pool over transposed planes": op("MaxPool", op("Transpose", "first", perm=[0, 1, 3, 2]), kernel_shape=[3, 2]),
    "a softmax down columns": op("Softmax", "first", axis=2),
}
INPUTS = {"first": (np.float32, ["N", 10, "H", "W"]), "last": (np.float32, ["N", "H", "W", 24])}


@pytest.mark.parametrize("name", CASES)
def test_strips_end_at_any_extent(gpu, name, monkeypatch):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("element kernels are the same on every chip")
    monkeypatch.setenv("STEPPE_TILE", "1")
    model, _ = model_of([CASES[name]], INPUTS, 20)
    # The second is shorter than a strip.
    feeds = [{"first": noise(2, 10, h, w), "last": noise(2, h, w, 24)} for h, w in [(19, 21), (3, 4)]]
    check(model, feeds, gpu)


@pytest.mark.parametrize("perm", [[0, 1, 2, 3, 4], [0, 1, 4, 3, 2], [0, 1, 3, 4, 2]])
def test_a_pool_of_planes_walks_them_as_they_are_stored(perm):
    pool = op("MaxPool", op("Transpose", "x", perm=perm), kernel_shape=[3, 3, 3])
    model, _ = model_of(
        [op("Transpose", pool, perm=np.argsort(perm).tolist())], {"x": (np.float32, [2, 8, 20, 30, 40])}, 20
    )
    (kernel,) = steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]
    assert kernel["detail"] == "windows in strips"


def test_a_window_costs_only_the_taps_that_reach_the_input(device):
    call = op("AveragePool", "x", kernel_shape=[1280, 1280], strides=[1280, 1280], ceil_mode=1)
    model, _ = model_of([call], {"x": (np.float32, [1, 6, 5, 3])}, 18)
    check(model, {"x": noise(1, 6, 5, 3)}, device, reference=lambda _, feed: [feed["x"].mean((2, 3), keepdims=True)])


@pytest.mark.parametrize("kind", ["AveragePool", "MaxPool"])
def test_a_window_over_the_whole_input_is_a_row_kernel(kind, device):
    call = op(kind, "x", kernel_shape=[9, 8], pads=[1, 0, 1, 1])
    model, _ = model_of([call], {"x": (np.float32, ["N", 6, 7, 7])}, 19)
    assert [kernel["kind"] for kernel in steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]] == [
        "row"
    ]
    check(model, {"x": noise(2, 6, 7, 7)}, device)


def test_an_antialiased_picture_of_any_size(device):
    call = op("Resize", "x", None, None, i64([1, 3, 5, 6]), mode="cubic", antialias=1)
    model, _ = model_of([call], {"x": (np.float32, [1, 3, "H", "W"])}, 18)
    check(model, [{"x": noise(1, 3, 37, 50)}, {"x": noise(1, 3, 4, 7)}], device)
