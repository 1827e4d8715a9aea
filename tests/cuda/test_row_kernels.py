"""Row kernels for few rows and for many, along rows and down columns."""

import numpy as np
import pytest

from launches import traced
from operator_cases import is_emulated, model_of, noise, op
from support import assert_close, check, outputs_of_the_program


@pytest.mark.parametrize("length", [24, 1544])
def test_many_rows_are_normalised_as_few_are(gpu, length, tmp_path):
    if gpu not in ("cuda", "cuda:0"):
        pytest.skip("the program runs on the first GPU")
    scale = noise(length).astype(np.float16)
    calls = [op("LayerNormalization", name, scale) for name in ("few", "many")]
    model, _ = model_of(calls, {"few": (np.float16, ["N", length]), "many": (np.float16, ["M", length])}, 21)
    # A multiprocessor starts at most 4,096 threads, and each takes up to 32 elements.
    rows = 300_000 // length * (1 if is_emulated(gpu) else 132) + 1
    feed = {"few": noise(3, length).astype(np.float16), "many": noise(rows, length).astype(np.float16)}
    small_card = {"STEPPE_HOST_GPU": "sm_90:1", "STEPPE_TILE": "1"}
    outputs = outputs_of_the_program(model, feed, tmp_path, small_card if is_emulated(gpu) else {})
    centred = [x - x.mean(1, keepdims=True, dtype=np.float32) for x in feed.values()]
    assert_close(outputs, [(x / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale).astype(np.float16) for x in centred])


@pytest.mark.parametrize(
    ("declared", "axis", "shapes"),
    [
        (["N", "H", "W"], 2, [(2, 4100, 11), (2, 4100, 131)]),  # So many rows that few threads share each.
        (["N", 3, "L"], 2, [(2, 3, 9001), (1, 3, 5)]),  # Signals, which are cut into chunks.
        (["N", "L", 12], 1, [(2, 700, 12), (1, 3, 12)]),
        (["N", 70, "W"], 1, [(2, 70, 45)]),  # Columns that start on no vector.
    ],
)
def test_a_softmax_along_an_open_extent(gpu, declared, axis, shapes):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("row kernels are the same on every chip")
    model, _ = model_of([op("LogSoftmax", "x", axis=axis)], {"x": (np.float32, declared)}, 21)
    check(model, [{"x": noise(*shape)} for shape in shapes], gpu)


@pytest.mark.parametrize("width", ["W", 1536])
def test_few_columns_and_many_have_kernels_of_their_own(gpu, width, tmp_path):
    """Loads in large batches serve a few long columns, but would double the time of many short ones."""
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("row kernels are the same on every chip")
    model, _ = model_of([op("Hardmax", "x", axis=1)], {"x": (np.float32, ["N", "L", width])}, 21)
    for variant, shape in enumerate([(1, 150, 1536), (22, 3, 1536)]):
        x = noise(*shape)
        outputs, launches = traced(model, {"x": x}, gpu, "fp32", tmp_path)
        assert [int(launch["variant"]) for launch in launches] == [variant]
        assert_close(outputs, [(x == x.max(1, keepdims=True)).astype(np.float32)])
