"""Pointwise convolutions that apply the maps before them as they load their input."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv, excited
from operator_cases import is_emulated, model_of, noise, op
from support import check, open_session, raises, spilled_bytes

CLOSE = {"rtol": 1e-2, "atol": 1e-2}


def normalised(x, channels, dtype):
    gains, shifts, means = (noise(channels, seed=i).astype(dtype) for i in range(3))
    return op("Relu", op("BatchNormalization", x, gains, shifts, means, np.full(channels, 2, dtype)))


def block(kind, channels, outputs, dtype):
    """The features have a second reader, so the kernel that stores them cannot take the maps."""
    features = conv(op("Transpose", "x", perm=[0, 3, 1, 2]), 16, channels, dtype=dtype)
    before = excited(features, channels, 8, dtype) if kind == "scales" else normalised(features, channels, dtype)
    last = [op("Transpose", y, perm=[0, 2, 3, 1]) for y in (conv(before, channels, outputs, dtype=dtype), features)]
    return model_of(last, {"x": (dtype, ["N", "H", 7, 16])}, 20)[0]


def on_hopper(gpu):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("only Hopper's kernel has a prologue")


@pytest.mark.parametrize(
    ("kind", "channels", "outputs", "dtype", "precision"),
    [
        ("scales", 200, 40, np.float16, "tf32"),
        ("scales", 24, 24, np.float32, "fp16"),
        ("norm", 88, 136, np.float32, "tf32"),
        ("norm", 96, 32, np.float16, "tf32"),
    ],
)
def test_every_tile_applies_the_maps(gpu, monkeypatch, kind, channels, outputs, dtype, precision):
    on_hopper(gpu)
    model = block(kind, channels, outputs, dtype)
    plan = steppe.explain(model.SerializeToString(), target="sm_90", precision=precision)
    assert plan["kernels"][-1]["detail"].endswith("wgmma, with a prologue")
    feed = {"x": noise(5, 9, 7, 16).astype(dtype)}
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = check(model, feed, gpu, precision, **CLOSE)
    first, _ = session.run(None, feed)
    for tile in range(1, 14):
        monkeypatch.setenv("STEPPE_TILE", str(tile))
        np.testing.assert_allclose(session.run(None, feed)[0], first, **CLOSE)


def test_a_result_too_large_for_a_half_is_reported(gpu):
    on_hopper(gpu)
    features = conv("x", 16, 32)
    model, _ = model_of(
        [conv(op("Mul", features, np.float32(1e3)), 32, 8), features], {"x": (np.float32, [1, 16, 4, 4])}, 20
    )
    session = open_session(model, gpu, "fp16")
    with raises(steppe.errors.RuntimeException, "overflowed float16"):
        session.run(None, {"x": noise(1, 16, 4, 4) * 1e3})


def test_no_tile_spills(tmp_path):
    spilled = spilled_bytes(block("norm", 512, 256, np.float32), 90, "fp16", "Sm90Config", tmp_path)
    assert set(spilled.values()) == {0}
