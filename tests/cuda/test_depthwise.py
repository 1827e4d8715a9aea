"""The depthwise kernel, with the convolution before it and the pool after it."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv, depthwise, inverted_residual, silu
from operator_cases import i64, is_emulated, model_of, noise, on_one_chip, op
from support import assert_close, check, onnxruntime_outputs, open_session, raises, run

PLANES = op("Transpose", "last", perm=[0, 3, 1, 2])
WIDE = conv(PLANES, 24, 72)
SAME = {"auto_pad": "SAME_UPPER", "pads": None, "strides": [2, 2]}
# Input "first" has 3 channels first, and "last" has 24 last.
CASES = {
    "no maps between": depthwise(WIDE, 72, (5, 5)),
    "strides, and padding that follows the size": op("Relu", depthwise(silu(WIDE), 72, **SAME)),
    "odd channels from a slice": depthwise(
        op("Relu", conv(op("Slice", PLANES, i64([3]), i64([22]), i64([1])), 19, 37)),
        37,
        (2, 3),
        strides=[2, 1],
        dilations=[1, 2],
        pads=[0, 9, 3, 1],
    ),
    "a stem and a pool with stride 1": op(
        "MaxPool", conv("first", 3, 40, (7, 7), strides=[2, 2], pads=[3] * 4), kernel_shape=[3, 3], pads=[1] * 4
    ),
    "a stem and a depthwise convolution": depthwise(
        silu(conv(op("Sub", "first", noise(3, 1, 1)), 3, 16, (3, 3), **SAME)), 16
    ),
    "sums": op("GlobalAveragePool", op("HardSwish", depthwise(PLANES, 24, strides=[1, 2]))),
}
INPUTS = {"first": (np.float32, ["N", 3, "H", "W"]), "last": (np.float32, ["N", "H", "W", 24])}
FEEDS = [{"first": noise(n, 3, h, w), "last": noise(n, h, w, 24)} for n, h, w in [(2, 21, 37), (1, 1, 2)]]
CLOSE = {"rtol": 1e-2, "atol": 1e-2}


def kinds(model, **options):
    return [kernel["kind"] for kernel in steppe.explain(model.SerializeToString(), **options)["kernels"]]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("name", CASES)
def test_layers_share_a_kernel_in_any_tile(gpu, name, precision, monkeypatch):
    on_one_chip(gpu)
    if is_emulated(gpu) and precision != ("tf32", "fp16")[list(CASES).index(name) % 2]:
        pytest.skip("the emulator takes the precisions in turn")
    model, _ = model_of([CASES[name]], INPUTS, 20)
    monkeypatch.setenv("STEPPE_TILE", "0")
    assert kinds(model, target="sm_90", precision=precision) == ["depthwise"] + ["row"] * (name == "sums")
    session = open_session(model, gpu, precision)
    for feed in FEEDS:
        expected = onnxruntime_outputs(model, feed)
        for tile in [-1, 0, 38] if is_emulated(gpu) else range(-1, 100):
            monkeypatch.setenv("STEPPE_TILE", str(tile))
            assert_close(session.run(None, feed), expected, **CLOSE)


@pytest.mark.parametrize(("dtype", "precision"), [(np.float32, "tf32"), (np.float16, "fp16")])
def test_a_block_with_squeeze_and_excitation_is_four_kernels(gpu, dtype, precision):
    if is_emulated(gpu) and gpu != ("cuda:0" if dtype == np.float32 else "cuda:2"):
        pytest.skip("the emulator takes tf32 on Hopper, and halves on Turing")
    block = op("Add", inverted_residual(PLANES, 24, 40, dtype=dtype), PLANES)
    model, _ = model_of([op("Transpose", block, perm=[0, 2, 3, 1])], {"last": (dtype, ["N", 9, 11, 24])}, 20)
    for target in ["sm_89", "sm_90"]:
        assert len(kinds(model, target=target, precision=precision)) == 4
    check(model, {"last": noise(2, 9, 11, 24).astype(dtype)}, gpu, precision, **CLOSE)


def test_float32_stays_exact(gpu):
    on_one_chip(gpu)
    model, _ = model_of([op("GlobalAveragePool", silu(depthwise(WIDE, 72)))], INPUTS, 20)
    assert kinds(model, target="sm_90", precision="fp32")[1] == "depthwise"
    check(model, FEEDS, gpu)


def test_an_infinite_pixel_reaches_only_its_own_windows(gpu, monkeypatch):
    on_one_chip(gpu)
    monkeypatch.setenv("STEPPE_TILE", "0")
    model, _ = model_of([CASES["a stem and a depthwise convolution"]], INPUTS, 20)
    feed = {name: array.copy() for name, array in FEEDS[0].items()}
    feed["first"][0, 1, 8, 14] = np.inf
    (got,), (expected,) = run(model, feed, gpu, "tf32"), onnxruntime_outputs(model, feed)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))


def test_padding_alone_may_hold_windows(gpu, monkeypatch):
    on_one_chip(gpu)
    monkeypatch.setenv("STEPPE_TILE", "0")
    model, _ = model_of([depthwise(conv("first", 3, 16, (3, 3), pads=[3] * 4), 16)], INPUTS, 20)
    assert kinds(model, target="sm_90") == ["depthwise"]
    empty = {"first": noise(1, 3, 0, 2), "last": noise(1, 0, 2, 24)}
    # Two rows of zeros stand for two of the padding.
    padded, _ = model_of([depthwise(conv("first", 3, 16, (3, 3), pads=[2, 3, 2, 3]), 16)], INPUTS, 20)
    expected = onnxruntime_outputs(padded, {"first": 0 * noise(1, 3, 2, 2), "last": noise(1, 2, 2, 24)})
    assert_close(run(model, empty, gpu, "tf32"), expected, **CLOSE)


def test_an_operand_that_overflows_float16_fails_the_run(gpu, monkeypatch):
    on_one_chip(gpu)
    monkeypatch.setenv("STEPPE_TILE", "0")
    model, _ = model_of([CASES["strides, and padding that follows the size"]], INPUTS, 20)
    assert kinds(model, target="sm_90", precision="fp16") == ["depthwise"]
    with raises(steppe.errors.RuntimeException, "overflowed float16"):
        run(model, FEEDS[1] | {"last": FEEDS[1]["last"] * 1e6}, gpu, "fp16")


@pytest.mark.parametrize(
    "calls",
    [
        [depthwise(WIDE, 72), WIDE],
        [depthwise(op("Add", WIDE, conv(PLANES, 24, 72, (3, 3), pads=[1] * 4)), 72)],
        [depthwise(conv(conv(PLANES, 24, 2048), 2048, 64), 64, (5, 5))],
    ],
    ids=["another reader", "another operand", "a halo that costs too much"],
)
def test_some_layers_keep_their_own_kernels(calls):
    assert "depthwise" not in kinds(model_of(calls, INPUTS, 20)[0], target="sm_90")
