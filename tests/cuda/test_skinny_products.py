"""Products of a few rows, and those whose weights stay in 4 or 8 bits."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper

import steppe
from launches import traced
from support import model_from_nodes, model_from_text, open_session, random_array

f16, f32, bf16 = np.float16, np.float32, ml_dtypes.bfloat16


def assert_near(got, expected, allowed=2e-3):
    assert got.shape == expected.shape
    assert np.abs(got.astype(np.float64) - expected).max() <= allowed * np.abs(expected).max()


def details(model, precision="tf32", target="sm_90"):
    return [
        k["detail"] for k in steppe.explain(model.SerializeToString(), target=target, precision=precision)["kernels"]
    ]


def n_bits(depth, columns, bits, block, zero_points, dtype, name="w"):
    """A node from x to `name`, its initializers, and its weight."""
    generator = np.random.default_rng([depth, columns, *name.encode()])
    blocks = -(-depth // block)

    def packed(codes):
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (8 // bits))])
        return sum(codes[:, i :: 8 // bits] << i * bits for i in range(8 // bits)).astype(np.uint8)

    codes = generator.integers(0, 1 << bits, (columns, blocks * block))
    scales = (generator.uniform(-1, 1, (columns, blocks)) / (4 << bits)).astype(dtype)
    tensors = {f"{name}_codes": packed(codes).reshape(columns, blocks, -1), f"{name}_scales": scales}
    zeros = np.full((columns, blocks), 1 << bits - 1)
    if zero_points == "integer":
        zeros = generator.integers(0, 1 << bits, zeros.shape)
        tensors[f"{name}_zeros"] = packed(zeros)
    elif zero_points == "float":
        zeros = tensors[f"{name}_zeros"] = generator.uniform(0, 1 << bits, zeros.shape).astype(dtype)
    weight = (codes - zeros.astype(float).repeat(block, 1)) * scales.astype(float).repeat(block, 1)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    node = helper.make_node("MatMulNBits", ["x", *tensors], [name], domain="com.microsoft", **attributes)
    return node, tensors, weight[:, :depth].T


def with_contrib(nodes, depth, dtype, outputs, tensors):
    model = model_from_nodes(nodes, {"x": (dtype, ["M", depth])}, outputs, tensors)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize(
    ("depth", "columns", "bits", "block", "zero_points", "dtype", "precision"),
    [
        (200, 77, 4, 16, "integer", f16, "tf32"),
        (300, 40, 8, 128, "integer", f16, "tf32"),
        (192, 72, 4, 32, "float", f16, "tf32"),
        (320, 72, 4, 256, None, f32, "tf32"),
        (192, 72, 8, 32, "integer", f32, "fp16"),
        (192, 72, 2, 64, None, bf16, "tf32"),
    ],
)
def test_each_format_of_matmul_n_bits(depth, columns, bits, block, zero_points, dtype, precision, device):
    node, tensors, weight = n_bits(depth, columns, bits, block, zero_points, dtype)
    model = with_contrib([node], depth, dtype, ["w"], tensors)
    assert f"int{max(bits, 4)} weights" in details(model, precision)[-1]
    x = random_array((11, depth), dtype)
    (got,) = open_session(model, device, precision).run(None, {"x": x})
    assert_near(got, x.astype(float) @ weight, 1e-2 if dtype == bf16 else 2e-3)


def test_each_tile_computes_a_gated_unit(gpu, monkeypatch):
    depth, columns = 1088, 20
    parts = [n_bits(depth, columns, 4, 32, None, f16, name) for name in ("gate", "up")]
    nodes = [part[0] for part in parts]
    nodes += [helper.make_node("Sigmoid", ["gate"], ["open"]), helper.make_node("Mul", ["open", "up"], ["y"])]
    model = with_contrib(nodes, depth, f16, ["y"], parts[0][1] | parts[1][1])
    assert details(model) == ["float16 mma.sync, int4 weights"]
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, gpu, "tf32")
    for tile in range(12):
        monkeypatch.setenv("STEPPE_TILE", str(tile))
        x = random_array((67 if tile in (1, 2) else 19 if tile % 2 == 0 else 1, depth), f16)
        gate, up = (x.astype(float) @ part[2] for part in parts)
        assert_near(session.run(None, {"x": x})[0], up / (1 + np.exp(-gate)), 4e-3)


@pytest.mark.parametrize(
    ("dtype", "block", "is_packed"),
    [(np.int8, 0, True), (ml_dtypes.int4, 48, True), (ml_dtypes.uint4, 192, True), (np.uint8, 12, False)],
)
def test_a_dequantised_weight_stays_packed(dtype, block, is_packed, device):
    depth, columns = 384, 72
    limits, generator = ml_dtypes.iinfo(dtype), np.random.default_rng(0)
    shape = (depth // block, columns) if block else (columns,)
    codes, zeros = (generator.integers(limits.min, limits.max + 1, size) for size in ((depth, columns), shape))
    scales = generator.uniform(0.01, 0.02, shape).astype(f32)
    gains = random_array(columns)
    model = model_from_text(
        f"""g (float[M,{depth}] x) => (y) {{
            w = DequantizeLinear<axis={0 if block else 1}, block_size={block}>(codes, scales, zeros)
            product = MatMul(x, w)  y = Mul(product, gains) }}""",
        initializers={"codes": codes.astype(dtype), "scales": scales, "zeros": zeros.astype(dtype), "gains": gains},
    )
    assert (f"int{limits.bits} weights" in details(model)[-1]) == is_packed
    x = random_array((3, depth))
    weight = (codes - zeros.repeat(block, 0)) * scales.repeat(block, 0) if block else (codes - zeros) * scales
    assert_near(open_session(model, device, "tf32").run(None, {"x": x})[0], x @ weight * gains)


@pytest.mark.parametrize(("bits", "block", "zero_points"), [(4, 32, None), (4, 16, "integer"), (8, 128, "integer")])
def test_weights_take_little_more_than_in_the_file(bits, block, zero_points):
    node, tensors, _ = n_bits(896, 512, bits, block, zero_points, f16)
    model = with_contrib([node], 896, f16, ["w"], tensors).SerializeToString()
    assert steppe.explain(model, target="sm_80")["weight_bytes"] <= 1.2 * len(model)


def test_a_quantised_table_stays_packed():
    codes, scales = random_array((512, 64), np.uint8), random_array((512, 4), f16)
    attributes = {"domain": "com.microsoft", "block_size": 32, "bits": 4}
    node = helper.make_node("GatherBlockQuantized", ["codes", "x", "scales"], ["y"], **attributes)
    model = with_contrib([node], 2, np.int64, ["y"], {"codes": codes, "scales": scales}).SerializeToString()
    assert steppe.explain(model, target="sm_80")["weight_bytes"] <= 1.2 * len(model)


def test_quantised_activations_multiply_their_codes():
    model = model_from_text(
        """g (float[M,128] x) => (y) <float scale = {0.1}> {
            steps = QuantizeLinear(x, scale)  rounded = DequantizeLinear(steps, scale)
            w = DequantizeLinear(codes, scale)  y = MatMul(rounded, w) }""",
        initializers={"codes": random_array((128, 128), np.int8)},
    )
    assert details(model)[-1] == "uint8 wgmma"


NORMS = {
    "rms": ("RMSNormalization(x, gains)", lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)),
    "layer": (
        "LayerNormalization(x, gains)",
        lambda x: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5),
    ),
}


def projections(norm, depth, dtype, residual="x"):
    """Three products of one norm, each with an epilogue of its own."""
    weights = {
        name: random_array((depth, n), dtype, n) / dtype(16) for name, n in (("a", depth), ("b", 250), ("c", 256))
    }
    weights |= {"gains": random_array(depth, dtype), "bias": random_array(256, dtype)}
    model = model_from_text(
        f"""g ({"float16" if dtype == f16 else "float"}[1,M,{depth}] x) => (first, second, third) {{
            normal = {NORMS[norm][0]}
            pa = MatMul(normal, a)  first = Add(pa, {residual})
            pb = MatMul(normal, b)  second = Relu(pb)
            pc = MatMul(normal, c)  third = Add(pc, bias) }}""",
        23,
        weights,
    )

    def expected(x):
        w = {name: array.astype(float) for name, array in weights.items()}
        normal = NORMS[norm][1](x.astype(float)) * w["gains"]
        return (
            normal @ w["a"] + (x if residual == "x" else normal),
            (normal @ w["b"]).clip(0),
            normal @ w["c"] + w["bias"],
        )

    return model, expected


@pytest.mark.parametrize(("norm", "depth", "dtype"), [("rms", 376, f16), ("layer", 312, f32)])
def test_few_rows_take_one_launch_for_a_norm_and_its_products(norm, depth, dtype, gpu, tmp_path):
    model, expected = projections(norm, depth, dtype)
    for rows, count in ((2, 1), (13, 2)):
        x = random_array((1, rows, depth), dtype) + 1
        outputs, launches = traced(model, {"x": x}, gpu, "tf32", tmp_path)
        for got, wanted in zip(outputs, expected(x), strict=True):
            assert_near(got, wanted)
        if not any("FMA" in str(launch) for launch in launches):  # Turing has no tensor cores for float32.
            assert len(launches) == count


def test_a_norm_that_an_epilogue_reads_is_stored(device):
    model, expected = projections("rms", 376, f16, residual="normal")
    x = random_array((1, 1, 376), f16)
    for got, wanted in zip(open_session(model, device, "tf32").run(None, {"x": x}), expected(x), strict=True):
        assert_near(got, wanted)
