"""The kernel for a stem and its max pool."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv, pooled_stem, silu
from operator_cases import i64, is_emulated, model_of, noise, on_one_chip, op
from support import assert_close, check, onnxruntime_outputs, open_session, raises, run

CLOSE = {"rtol": 1e-2, "atol": 1e-2}
PLANES = ["N", 4, "H", "W"]


def channels(count, x="x"):
    return op("Slice", x, i64([0]), i64([count]), i64([1]))


def pool(x, taps, **attributes):
    return op("MaxPool", x, kernel_shape=taps, strides=[2, 2], **attributes)


CASES = {
    "ResNet's": pooled_stem(channels(3), 64),
    "odd channels, and no padding": pool(conv(channels(3), 3, 83, (3, 3), strides=[2, 2]), [3, 3]),
    "grey, with stride 1": pool(op("Relu", conv(channels(1), 1, 20, (5, 5), pads=[2] * 4)), [2, 2]),
    "a partial last window": pool(silu(conv(channels(3), 3, 16, (3, 3), pads=[1] * 4)), [3, 2], ceil_mode=1),
    "four channels": pool(conv("x", 4, 128, (7, 7), strides=[2, 1], pads=[3, 2, 1, 4]), [2, 3], pads=[1, 2, 0, 1]),
    "zeros round negative values, and maps after": op(
        "Tanh",
        pool(
            op("Pad", op("Sub", conv(channels(2), 2, 32, (3, 2), pads=[1] * 4), noise(1) + 9), i64([0, 0, 1, 1] * 2)),
            [3, 3],
        ),
    ),
    "padding that follows the size": pool(
        op("Relu", conv(channels(3), 3, 24, (3, 3), strides=[2, 2], auto_pad="SAME_UPPER")),
        [3, 3],
        auto_pad="SAME_UPPER",
    ),
}


def implementations(model, precision="tf32"):
    plan = steppe.explain(model.SerializeToString(), target="sm_89", precision=precision)
    return [kernel["detail"] for kernel in plan["kernels"]]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_a_stem_and_its_pool_are_one_kernel_in_any_tile(gpu, name, precision, monkeypatch):
    on_one_chip(gpu)
    model, _ = model_of([CASES[name]], {"x": (np.float32, PLANES)}, 20)
    (implementation,) = implementations(model, precision)
    assert implementation.endswith("pooled in registers")
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, gpu, precision)
    for shape in [(2, 4, 23, 67), (1, 4, 7, 8)] + [(3, 4, 301, 517)] * (not is_emulated(gpu)):
        feed = {"x": noise(*shape)}
        expected = onnxruntime_outputs(model, feed)
        for tile in [-1, 2] if is_emulated(gpu) else range(-1, 40):
            monkeypatch.setenv("STEPPE_TILE", str(tile))
            assert_close(session.run(None, feed), expected, **CLOSE)


def test_halves_with_channels_last_on_every_chip(gpu):
    stem = conv(op("Transpose", "x", perm=[0, 3, 1, 2]), 3, 32, (7, 7), dtype=np.float16, strides=[2, 2], pads=[3] * 4)
    model, _ = model_of([pool(stem, [3, 3], pads=[1] * 4)], {"x": (np.float16, [1, 18, 35, 3])}, 20)
    assert implementations(model) == ["float16 mma.sync, pooled in registers"]
    check(model, {"x": noise(1, 18, 35, 3).astype(np.float16)}, gpu, "tf32", **CLOSE)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_nan_reaches_only_its_own_windows(gpu, precision):
    on_one_chip(gpu)
    model, _ = model_of(
        [pool(conv("x", 3, 16, (3, 3), strides=[2, 2]), [2, 2])], {"x": (np.float32, [1, 3, 9, 33])}, 20
    )
    x = noise(1, 3, 9, 33).copy()
    x[0, :, 5, 13] = np.nan
    (got,) = run(model, {"x": x}, gpu, precision)
    assert np.argwhere(np.isnan(got).any(axis=(0, 1))).tolist() == [[1, 3]]


def test_an_operand_that_overflows_float16_fails_the_run(gpu):
    on_one_chip(gpu)
    model, _ = model_of([CASES["ResNet's"]], {"x": (np.float32, PLANES)}, 20)
    with raises(steppe.errors.RuntimeException, "overflowed float16"):
        run(model, {"x": noise(1, 4, 7, 8) * 1e6}, gpu, "fp16")


def test_a_global_pool_after_it_has_its_own_kernel(gpu):
    on_one_chip(gpu)
    model, _ = model_of([op("GlobalAveragePool", CASES["ResNet's"])], {"x": (np.float32, PLANES)}, 20)
    assert implementations(model)[0].endswith("pooled in registers")
    check(model, {"x": noise(2, 4, 13, 30)}, gpu, "tf32", **CLOSE)


def test_a_picture_narrower_than_a_strip_is_left_to_other_kernels():
    model, _ = model_of([CASES["ResNet's"]], {"x": (np.float32, ["N", 4, 8, 8])}, 20)
    assert not any("pooled" in implementation for implementation in implementations(model))
