"""The wgmma kernel where each block takes several large tiles: deferred epilogues, bands and multicast.

An emulated GPU has four multiprocessors here, and a real one gets as many more rows as it has more of those.
"""

import csv

import numpy as np
import onnx
import pytest

from operator_cases import is_emulated, model_of, op
from support import assert_close, onnxruntime_outputs, open_session, outputs_of_the_program, spilled_bytes


def whole(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(-1, 2, shape).astype(np.float32)


def halves(x):
    return op("Cast", x, to=onnx.TensorProto.FLOAT16) if isinstance(x, str) else x.astype(np.float16)


def floats(x):
    return op("Cast", x, to=onnx.TensorProto.FLOAT)


def linear(depth, columns, narrow=halves):
    return op("Add", op("MatMul", narrow("x"), narrow(whole(depth, columns))), narrow(whole(columns)))


def as_given(x):
    return x


def picture(channels):
    return op("Transpose", op("Reshape", halves("x"), np.int64([-1, 13, 25, channels])), perm=[0, 3, 1, 2])


# The call, the depth of "x", and the columns of "y".
CASES = {
    "an activation": (op("Relu", linear(768, 768)), 768, 1),
    "a ragged edge": (op("Relu", linear(776, 760)), 776, 1),
    "a residual": (op("Add", linear(768, 760), "y"), 768, 760),
    "a wide residual": (op("Add", floats(linear(768, 256)), op("Mul", floats("y"), np.float32(2**17))), 768, 256),
    "float32": (op("Relu", linear(416, 768, as_given)), 416, 1),
    "a gate": (
        op("Mul", op("Sign", linear(768, 384)), op("MatMul", halves("x"), halves(whole(768, 384, seed=1)))),
        768,
        1,
    ),
    "taps": (op("Conv", picture(128), halves(whole(256, 128, 3, 3)), halves(whole(256)), pads=[1] * 4), 128, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_each_block_takes_several_tiles(gpu, name, tmp_path):
    if gpu not in ("cuda", "cuda:0"):
        pytest.skip("the program runs on the first GPU")
    call, depth, columns = CASES[name]
    # Eleven tiles of 128 rows make a whole band and an odd one.
    rows = 13 * 25 * (4 if is_emulated(gpu) else 133)
    feed = {"x": whole(rows, depth, seed=2), "y": halves(whole(rows, columns, seed=3))}
    model, _ = model_of([call], {key: (x.dtype, ["M", x.shape[1]]) for key, x in feed.items()}, 21)
    machine = {"STEPPE_TRACE": "trace.tsv"} | ({"STEPPE_HOST_GPU": "sm_90:4"} if is_emulated(gpu) else {})
    assert_close(outputs_of_the_program(model, feed, tmp_path, machine), onnxruntime_outputs(model, feed), 0, 0)
    launches = csv.DictReader((tmp_path / "trace.tsv").read_text().splitlines()[1:], delimiter="\t")
    products = [(launch["block"], launch["cluster"]) for launch in launches if "wgmma" in launch["detail"]]
    assert products == [("384x1x1", "2")] or not is_emulated(gpu)


@pytest.mark.parametrize("narrow", [halves, as_given])
def test_a_large_tile_is_split_along_k(gpu, narrow, monkeypatch):
    depth = 3072 if narrow is halves else 1536
    feed = {"x": whole(130, depth, seed=2), "y": narrow(whole(130, 152, seed=3))}
    call = op("Relu", op("Add", linear(depth, 152, narrow), "y"))
    model, _ = model_of([call], {key: (x.dtype, ["M", x.shape[1]]) for key, x in feed.items()}, 21)
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("only the first emulated GPU has wgmma")
    monkeypatch.setenv("STEPPE_TILE", "0")
    session, expected = open_session(model, gpu, "tf32"), onnxruntime_outputs(model, feed)
    for schedule in range(48):
        monkeypatch.setenv("STEPPE_TILE", str(schedule))
        assert_close(session.run(None, feed), expected, 0, 0, [f"with schedule {schedule}"])


def test_a_large_tile_holds_a_float32_residual_without_spilling(tmp_path):
    call = op("Add", op("Add", op("MatMul", "x", whole(384, 160)), whole(160)), "r")
    model, _ = model_of([call], {"x": (np.float32, ["M", 384]), "r": (np.float32, ["M", 160])}, 20)
    spills = spilled_bytes(model, 90, "tf32", "Sm90Config", tmp_path)
    large = {kernel: spilled for kernel, spilled in spills.items() if "true" in kernel}
    assert any("2, 1, 160" in kernel for kernel in large)
    assert large == dict.fromkeys(large, 0)
