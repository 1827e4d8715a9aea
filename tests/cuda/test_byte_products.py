"""Convolutions and products of int8, uint8 and float8 on tensor cores, with each tile forced in turn.

Integers span their whole range, floats are small whole numbers and scales are powers of two, so all results are exact.
"""

import csv

import ml_dtypes
import numpy as np
import onnx
import pytest

import steppe
from operator_cases import f32, is_emulated, model_of, op
from support import assert_close, onnxruntime_outputs, open_session, outputs_of_the_program

KINDS = {"int8": np.int8, "uint8": np.uint8, "float8": np.float32}
FLOAT8_ZERO = np.zeros((), ml_dtypes.float8_e4m3fn)
# The weight's shape, the attributes of a convolution, and the input's shape after the batch.
SHAPES = {
    "3x3": ((64, 64, 3, 3), {"pads": [1] * 4}, (64, 9, 11)),
    "1x1": ((256, 144, 1, 1), {}, (144, 7, 13)),
    "strided": ((40, 24, 3, 3), {"strides": [2, 2], "pads": [1, 0, 0, 1]}, (24, 12, 15)),
    "stem": ((64, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, (3, 22, 27)),
    "grouped": ((128, 4, 3, 3), {"group": 32, "pads": [1] * 4}, (128, 6, 7)),
    "odd groups": ((15, 7, 2, 2), {"group": 3}, (21, 6, 7)),
    "volume": ((32, 48, 3, 3, 3), {"pads": [1] * 6}, (48, 3, 5, 9)),
    "deep taps": ((128, 512, 3, 3), {"pads": [1] * 4}, (512, 4, 5)),
    "ragged": ((100, 185), None, (47, 100)),
    "deep": ((3088, 192), None, (35, 3088)),
    "large": ((768, 768), None, (650, 768)),
}


def codes(kind, *shape, seed=0):
    low, high = {"int8": (-128, 128), "uint8": (0, 256), "float8": (-2, 3)}[kind]
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(KINDS[kind])


def as_float8(x):
    if isinstance(x, np.ndarray):
        return op("DequantizeLinear", x.astype(FLOAT8_ZERO.dtype), f32(1))
    return op("DequantizeLinear", op("QuantizeLinear", x, f32(1), FLOAT8_ZERO), f32(1))


def multiplied(x, weight, attributes, suffix=""):
    return op(("MatMul" if attributes is None else "Conv") + suffix, x, weight, **attributes or {})


class Layer:
    """A product that ends in its sums, in scaled floats, in codes, or in codes that have had a residual added."""

    def __init__(self, kind, shape, ending):
        self.kind, self.ending = kind, ending
        dimensions, self.attributes, self.shape = SHAPES[shape]
        self.weight = codes("float8" if kind == "float8" else "int8", *dimensions)
        columns = dimensions[1:] if self.attributes is None else (dimensions[0], *[1] * (len(dimensions) - 2))
        random = np.random.default_rng(0)
        self.scales = (2.0 ** (random.integers(-2, 1, columns) - (0 if kind == "float8" else 10))).astype(np.float32)
        self.bias = random.integers(-9, 9, columns).astype(np.float32)

    def model(self, feed):
        if self.kind == "float8":
            y = multiplied(as_float8("x"), as_float8(self.weight), self.attributes)
        else:
            y = multiplied("x", self.weight, self.attributes, "Integer")
        if self.ending != "sums":
            y = op("Add", op("Mul", op("Cast", y, to=onnx.TensorProto.FLOAT), self.scales), self.bias)
        if self.ending == "halves":
            y = op("Relu", op("Cast", y, to=onnx.TensorProto.FLOAT16))
        if self.ending == "residual":
            y = op("DequantizeLinear", op("QuantizeLinear", y, f32(1), np.array(0, np.int8)), f32(1))
            y = op("Add", y, op("DequantizeLinear", "r", f32(0.5)))
        if self.ending in ("codes", "residual"):
            y = op("QuantizeLinear", y, f32(1), np.array(0, np.uint8))
        return model_of([y], {name: (x.dtype, ["n", *x.shape[1:]]) for name, x in feed.items()}, 21)[0]

    def sums(self, x):
        """ONNX Runtime's integer kernels saturate on some processors, and its float32 is exact for half a weight."""

        def in_floats(weight):
            call = multiplied("x", weight.astype(np.float32), self.attributes)
            model, _ = model_of([call], {"x": (np.float32, x.shape)}, 21)
            return onnxruntime_outputs(model, {"x": x.astype(np.float32)})[0].astype(np.int32)

        sums = 16 * in_floats(self.weight // 16) + in_floats(self.weight % 16)
        return sums.astype(np.float32) if self.kind == "float8" else sums

    def case(self, batch):
        """A feed and its result."""
        feed = {"x": codes(self.kind, batch, *self.shape, seed=1)}
        y = self.sums(feed["x"])
        if self.ending != "sums":
            y = y.astype(np.float32) * self.scales + self.bias
        if self.ending == "halves":
            y = np.maximum(y.astype(np.float16), 0)
        if self.ending == "residual":
            feed["r"] = codes("uint8", *y.shape, seed=2)
            y = np.clip(np.rint(y), -128, 127) + feed["r"] * 0.5
        if self.ending in ("codes", "residual"):
            y = np.clip(np.rint(y), 0, 255).astype(np.uint8)
        return feed, y


# The last item has, for the emulated GPUs that run the case, the tiles that they force.
CASES = [
    ("uint8", "3x3", "codes", {"cuda:0": [0, 9], "cuda:2": [2]}),
    ("int8", "1x1", "residual", {"cuda:0": [11], "cuda:1": [2]}),
    ("int8", "strided", "floats", {"cuda:0": [0]}),
    ("uint8", "stem", "codes", {"cuda:0": [0]}),
    ("int8", "grouped", "codes", {}),
    ("uint8", "odd groups", "sums", {"cuda:1": [0]}),
    ("uint8", "volume", "sums", {}),
    ("int8", "ragged", "codes", {}),
    ("uint8", "deep", "sums", {"cuda:0": [3]}),
    ("int8", "deep", "residual", {"cuda:2": [6]}),
    ("float8", "deep taps", "floats", {"cuda:0": [0], "cuda:1": [1]}),
    ("float8", "ragged", "sums", {}),
    ("float8", "deep", "halves", {}),
    ("float8", "1x1", "codes", {}),
]


@pytest.mark.parametrize("family", ["wgmma", "mma.sync"])
@pytest.mark.parametrize(("kind", "shape", "ending", "sample"), CASES, ids=["-".join(case[:3]) for case in CASES])
def test_every_tile_gives_the_exact_result(gpu, family, kind, shape, ending, sample, monkeypatch):
    if is_emulated(gpu) and (gpu not in sample or (family == "wgmma") != (gpu == "cuda:0")):
        pytest.skip("not in an emulated GPU's sample")
    if family == "wgmma" and shape == "odd groups":
        pytest.skip("such groups go to mma.sync")
    layer = Layer(kind, shape, ending)
    cases = [layer.case(batch) for batch in ([2] if is_emulated(gpu) else [1, 3, 200])]
    if family == "mma.sync":
        monkeypatch.setenv("STEPPE_NO_HOPPER_KERNELS", "1")
    monkeypatch.setenv("STEPPE_TILE", "0")
    model = layer.model(cases[0][0])
    kernels = steppe.explain(model.SerializeToString(), target="sm_90", precision="tf32")["kernels"]
    assert [kernel["detail"] for kernel in kernels if kernel["kind"] in ("conv", "matmul")] == [f"{kind} {family}"]
    session = open_session(model, gpu, "tf32")
    for tile in sample[gpu] if is_emulated(gpu) else range(48):
        monkeypatch.setenv("STEPPE_TILE", str(tile))
        for feed, expected in cases:
            assert np.array_equal(session.run(None, feed)[0], expected), f"a batch of {len(expected)} with tile {tile}"


@pytest.mark.parametrize(("kind", "ending"), [("uint8", "codes"), ("int8", "halves")])
def test_each_block_defers_the_epilogues_of_several_large_tiles(gpu, kind, ending, tmp_path):
    if gpu not in ("cuda", "cuda:0"):
        pytest.skip("the program runs on the first GPU")
    layer = Layer(kind, "large", ending)
    feed, expected = layer.case(2 if is_emulated(gpu) else 67)
    machine = {"STEPPE_TRACE": "trace.tsv"} | ({"STEPPE_HOST_GPU": "sm_90:4"} if is_emulated(gpu) else {})
    assert_close(outputs_of_the_program(layer.model(feed), feed, tmp_path, machine), [expected], 0, 0)
    launches = csv.DictReader((tmp_path / "trace.tsv").read_text().splitlines()[1:], delimiter="\t")
    products = [(launch["detail"], launch["block"]) for launch in launches if "wgmma" in launch["detail"]]
    assert products == [(f"{kind} wgmma", "384x1x1")] or not is_emulated(gpu)


@pytest.mark.parametrize(("kind", "pads"), [("uint8", 1), ("int8", 0), ("int8", 1)])
def test_bytes_are_pooled_a_word_at_a_time(gpu, kind, pads, monkeypatch):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the emulator pools alike on every chip")
    planes = op("Transpose", "x", perm=[0, 3, 1, 2])
    pooled = op("MaxPool", planes, kernel_shape=[3, 3], strides=[2, 2], pads=[pads] * 4)
    feed = {"x": codes(kind, 2, 11, 13, 32)}
    model, _ = model_of([op("Transpose", pooled, perm=[0, 2, 3, 1])], {"x": (KINDS[kind], ["n", 11, 13, 32])}, 21)
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, gpu)
    for variant in range(2):
        monkeypatch.setenv("STEPPE_TILE", str(variant))
        assert_close(session.run(None, feed), onnxruntime_outputs(model, feed), 0, 0)


@pytest.mark.parametrize(("kind", "expected"), [("int8", [-128, 127]), ("uint8", [0, 255])])
def test_packed_conversions_round_to_even_and_saturate(gpu, kind, expected):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the emulator converts alike on every chip")
    x = np.arange(-128, 128, dtype=np.int8).reshape(4, 64)
    sums = op("Cast", op("MatMulInteger", "x", np.eye(64, dtype=np.int8)), to=onnx.TensorProto.FLOAT)
    scales = np.resize(np.float32([0.5, 2.5, -1.5, 1e30]), 64)
    call = op("QuantizeLinear", op("Mul", sums, scales), f32(1), np.zeros((), KINDS[kind]))
    model, _ = model_of([call], {"x": (np.int8, x.shape)}, 21)
    assert np.array_equal(open_session(model, gpu).run(None, {"x": x})[0], np.clip(np.rint(x * scales), *expected))


@pytest.mark.parametrize("depth", [4096, 16384])
def test_sums_of_float8_lose_far_less_than_its_rounding_does(gpu, depth, monkeypatch):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the emulator truncates only the sums of wgmma")
    random = np.random.default_rng(0)
    # The first schedule does not split K, which would shorten the sums.
    monkeypatch.setenv("STEPPE_TILE", "0")
    x = np.maximum(random.standard_normal((64, depth), np.float32), 0)
    weight = random.standard_normal((depth, 32), np.float32)
    model, _ = model_of([op("MatMul", as_float8("x"), as_float8(weight))], {"x": (np.float32, x.shape)}, 21)
    (found,) = open_session(model, gpu, "tf32").run(None, {"x": x})
    exact = x.astype(FLOAT8_ZERO.dtype).astype(np.float64) @ weight.astype(FLOAT8_ZERO.dtype).astype(np.float64)
    assert np.linalg.norm(found - exact) < np.linalg.norm(x @ weight - exact) / 5
