"""Quantised layers multiply their codes, and their tensors stay in 8 bits."""

import functools
from collections import Counter

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import steppe
from bench import agree
from operator_cases import Call, Table, f32, i64, is_emulated, model_of, noise, op
from support import assert_close, check, model_from_text, onnx_reference_outputs, onnxruntime_outputs, open_session, run

i8, u8 = np.int8, np.uint8


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng([seed, *shape]).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def rounded(x, scale, zero_point, dtype=np.float32):
    parameters = np.array(scale, dtype), np.array(zero_point)
    return op("DequantizeLinear", op("QuantizeLinear", x, *parameters), *parameters)


def weight(*shape, axis, seed=0, dtype=np.float32):
    """With a scale for each output, which keeps a layer's results near its inputs' size."""
    count = shape[axis]
    scales = np.linspace(1, 1.5, count) / 90 / np.sqrt(np.prod(shape) / count)
    return op("DequantizeLinear", codes(i8, *shape, seed=seed), scales.astype(dtype), np.zeros(count, i8), axis=axis)


def explained(model, target="sm_90", precision="fp16"):
    return steppe.explain(model.SerializeToString(), target=target, precision=precision)


def kinds(plan):
    return Counter(kernel["kind"] for kernel in plan["kernels"])


def operand_types(plan):
    return [kernel["detail"].split()[0] for kernel in plan["kernels"] if kernel["kind"] in ("conv", "matmul")]


PADS = {"pads": [1, 1, 1, 1]}
INTEGER_PRODUCTS = [
    op("ConvInteger", "image", codes(u8, 24, 16, 3, 3), u8(7), u8(131), **PADS),
    op("ConvInteger", "image", codes(i8, 8, 16, 3, 2), "zero", pads=[2, 0, 3, 1], strides=[2, 1], dilations=[1, 2]),
    op("ConvInteger", "signed", codes(u8, 8, 8, 3, 3), i8(-3), u8(90), group=2, **PADS),
    op("ConvInteger", "image", codes(u8, 8, 16, 1, 1), None, u8(127)),
    op("MatMulInteger", "rows", codes(u8, 40, 24), "zero", codes(u8, 24)),
    op("MatMulInteger", "rows", codes(i8, 40, 24), u8(128)),
    op("MatMulInteger", "rows", op("Transpose", "rows", perm=[0, 2, 1]), u8(3), "zero"),
]


def test_integer_products_are_exact(device):
    """ONNX Runtime is no reference here: its products of bytes saturate on some processors."""
    inputs = {"image": codes(u8, 2, 16, 7, 6), "signed": codes(i8, 1, 16, 5, 5), "rows": codes(u8, 2, 9, 40)}
    table = Table(inputs | {"zero": np.array(201, u8)}, INTEGER_PRODUCTS, reference=onnx_reference_outputs)
    table.check(device)
    plan = explained(model_of(table.calls, table.declared({}), 21)[0])
    assert len(operand_types(plan)) == len(INTEGER_PRODUCTS)
    assert set(operand_types(plan)) == {"int8", "uint8"}


def test_the_longest_sums_neither_saturate_nor_round(device):
    filters = np.full((16, 128, 3, 3), 127, i8)
    filters[1::2] = -128
    filters[:, 0, 0, 0] = np.arange(16)
    calls = [op("ConvInteger", "image", filters), op("MatMulInteger", "rows", filters.reshape(16, -1).T.copy())]
    inputs = {"image": np.full((1, 128, 3, 3), 255, u8), "rows": np.full((3, 1152), 255, u8)}
    Table(inputs, calls, reference=onnx_reference_outputs).check(device)


@pytest.mark.parametrize("shape", [[2, 32, 6, 7], ["n", 32, "h", "w"]], ids=["static", "open"])
def test_a_zero_point_is_corrected_at_each_border(device, shape):
    """The scales are powers of two, and no result is near a tie, so the arithmetic is exact."""
    small = op("DequantizeLinear", codes(i8, 32, 32, 1, 1) // 64, f32(1))
    inner = rounded(op("Conv", rounded("x", 1, i8(0)), small), 1, i8(-37))
    windows = [PADS, {"pads": [0, 2, 3, 1], "strides": [1, 2], "dilations": [2, 1]}]
    calls = [op("Conv", inner, op("DequantizeLinear", codes(i8, 32, 32, 3, 3), f32(0.25)), **one) for one in windows]
    model, _ = model_of(calls, {"x": (np.float32, shape)}, 21)
    session = open_session(model, device)
    for extents in [(2, 32, 6, 7), (1, 32, 2, 1)][: 1 + isinstance(shape[0], str)]:
        feed = {"x": (codes(i8, *extents) // 32).astype(np.float32)}
        assert_close(session.run(None, feed), onnxruntime_outputs(model, feed), 0, 0)
    plan = explained(model)
    assert kinds(plan) == {"element": 1, "conv": 3}
    assert plan["weight_bytes"] < 40_000


def convolutional_network(dtype=np.float32):
    def layer(x, outputs, inputs, taps, seed):
        filters = weight(outputs, inputs, taps, taps, axis=0, seed=seed, dtype=dtype)
        return op("Conv", x, filters, noise(outputs, seed=seed).astype(dtype) / 4, pads=[taps // 2] * 4)

    def signed(x):
        return rounded(x, 0.04, i8(5), dtype)

    def rectified(x):
        return rounded(op("Relu", x), 0.02, i8(-128), dtype)

    stem = rectified(layer(signed("x"), 32, 3, 3, 1))
    pooled = rounded(op("MaxPool", stem, kernel_shape=[3, 3], strides=[2, 2], **PADS), 0.02, i8(-128), dtype)
    block = rectified(op("Add", signed(layer(pooled, 32, 32, 3, 2)), pooled))
    joined = signed(op("Concat", signed(layer(block, 32, 32, 1, 3)), op("Relu", layer(block, 32, 32, 1, 4)), axis=1))
    features = signed(op("Flatten", signed(op("GlobalAveragePool", joined))))
    return op("Gemm", features, weight(48, 64, axis=0, dtype=dtype), transB=1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_convolutional_network_stores_only_codes(device, dtype):
    model, _ = model_of([convolutional_network(dtype)], {"x": (dtype, ["n", 3, 12, 12])}, 21)
    plan = explained(model)
    assert kinds(plan) == {"element": 2, "conv": 4, "row": 1, "matmul": 1}
    assert all("int8[" in kernel["output"] for kernel in plan["kernels"][:-1])
    assert set(operand_types(plan)) <= {"int8", "uint8"}
    feed = {"x": noise(2, 3, 12, 12).astype(dtype)}
    assert agree.relative_error(run(model, feed, device), onnxruntime_outputs(model, feed)) < 0.01


def encoder_layer(linear, quantises_attention=False):
    """One of BERT's, with two heads of 32."""

    def on_activations(x, scale=0.12, zero_point=2):
        return rounded(x, scale, i8(zero_point)) if quantises_attention else x

    def norm(x):
        return op("LayerNormalization", x, 1 + noise(64) / 8, noise(64) / 8)

    def heads(x, order):
        return on_activations(op("Transpose", op("Reshape", x, i64([0, 0, 2, 32])), perm=order))

    x = norm("x")
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (heads(y, order) for y, order in zip(linear(x, 64, [64] * 3, 1), orders, strict=True))
    scores = op("Add", op("Div", on_activations(op("MatMul", q, k)), f32(6)), "mask")
    mixed = op("MatMul", on_activations(op("Softmax", scores), 1 / 255, -128), v)
    merged = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), i64([0, 0, 64]))
    x = norm(op("Add", linear(merged, 64, [64], 4)[0], x))
    return norm(op("Add", linear(op("Gelu", linear(x, 64, [128], 5)[0]), 128, [64], 6)[0], x))


def static_linear(x, depth, widths, seed):
    x = rounded(x, 0.035, i8(-4))
    products = (op("MatMul", x, weight(depth, n, axis=1, seed=seed + i)) for i, n in enumerate(widths))
    return [op("Add", noise(widths[i], seed=i) / 4, rounded(y, 0.04 + i / 500, i8(i))) for i, y in enumerate(products)]


def dynamic_linear(x, depth, widths, seed):
    scale = f32(1 / 90 / np.sqrt(depth))
    weights = (codes(i8, depth, n, seed=seed + i) // 2 for i, n in enumerate(widths))
    return [op("com.microsoft.DynamicQuantizeMatMul", x, w, 2 * scale, i8(0), noise(w.shape[1]) / 4) for w in weights]


def float8_linear(x, depth, widths, seed):
    weights = (noise(depth, n, seed=seed + i) / np.float32(depth**0.5) for i, n in enumerate(widths))
    x = rounded(x, 0.01, float8_e4m3fn(0))
    return [op("MatMul", x, rounded(w, 0.002, float8_e4m3fn(0))) for w in weights]


@functools.cache
def with_float_activations(call):
    inputs = [with_float_activations(x) if isinstance(x, Call) else x for x in call.inputs]
    if call.op_type.endswith("DynamicQuantizeMatMul"):
        return op("Add", op("MatMul", inputs[0], inputs[1] * inputs[2]), inputs[4])
    if call.op_type == "DequantizeLinear" and isinstance(inputs[0], Call):
        return inputs[0].inputs[0]
    return op(call.op_type, *inputs, **call.attributes)


ENCODERS = {
    "qdq": (encoder_layer(static_linear, quantises_attention=True), "uint8", {"row": 3}),
    "dynamic": (encoder_layer(dynamic_linear), "uint8", {"row": 3, "element": 1 + 4}),
    "fp8": (encoder_layer(float8_linear), "float8", {"row": 3}),
}
ENCODER_INPUTS = {"x": (np.float32, ["n", "length", 64]), "mask": (np.float32, ["n", 1, 1, "length"])}


@pytest.mark.parametrize("form", ENCODERS)
def test_an_encoder_merges_its_projections_and_fuses_its_attention(device, form):
    call, operands, others = ENCODERS[form]
    model, _ = model_of([call], ENCODER_INPUTS, 21)
    plan = explained(model)
    assert operand_types(plan) == [operands] * 4
    # Two row kernels classify the mask's blocks.
    assert kinds(plan) == Counter(others) + Counter(matmul=4, attention=1, row=2)
    assert plan["float_layers"] == plan["unfused_attention"] == []
    feed = {"x": noise(2, 20, 64), "mask": np.where(noise(2, 1, 1, 20) > 1, f32(-1e4), f32(0))}
    exact = onnxruntime_outputs(model_of([with_float_activations(call)], ENCODER_INPUTS, 21)[0], feed)
    allowed = 1.25 * agree.relative_error(onnxruntime_outputs(model, feed), exact)
    assert agree.relative_error(run(model, feed, device, "fp16"), exact) <= allowed < 0.1


def test_attention_keeps_a_saturation_that_stands_for_a_relu(gpu):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the pass is the same for every chip")
    q, k, v = (rounded(name, 0.02, i8(-128)) for name in "qkv")
    call = op("MatMul", rounded(op("Softmax", op("MatMul", q, k)), 1 / 255, i8(-128)), v)
    feed = {"q": noise(2, 16, 32) / 2, "k": noise(2, 32, 16) / 2, "v": noise(2, 16, 32, seed=1)}
    model, _ = model_of([call], feed, 21)
    assert kinds(explained(model))["attention"] == 1
    assert agree.relative_error(run(model, feed, gpu, "tf32"), onnxruntime_outputs(model, feed)) < 0.02


def test_float8_runs_in_halves_where_a_chip_has_no_kernel_for_it(gpu):
    x = rounded("x", 0.01, float8_e4m3fn(0))
    filters = rounded(noise(32, 32, 3, 3), 0.01, float8_e4m3fn(0))
    calls = [op("Conv", x, filters, **PADS), float8_linear("rows", 64, [32], 0)[0]]
    feed = {"x": noise(1, 32, 5, 5), "rows": noise(24, 64)}
    model, _ = model_of(calls, feed, 21)
    plan = explained(model, "sm_80")
    assert operand_types(plan) == ["float16"] * 2
    assert [layer["reason"] for layer in plan["float_layers"]] == ["this GPU has no tensor cores for its type"] * 2
    assert agree.relative_error(run(model, feed, gpu, "tf32"), onnxruntime_outputs(model, feed)) < 1e-3


BLOCKS = op("DequantizeLinear", codes(i8, 64, 32), np.abs(noise(4, 32)), axis=0, block_size=16)
CHANNELS = np.linspace(0.01, 0.02, 64, dtype=np.float32), np.zeros(64, i8)
FLOAT_LAYERS = {
    "depthwise": op("Conv", rounded("x", 0.03, i8(1)), weight(64, 1, 3, 3, axis=0), group=64),
    "weight's scale": op("MatMul", rounded("x", 0.03, i8(1)), BLOCKS),
    "input's scale": op(
        "MatMul",
        op("DequantizeLinear", op("QuantizeLinear", "x", *CHANNELS, axis=3), *CHANNELS, axis=3),
        weight(64, 32, axis=1),
    ),
}


@pytest.mark.parametrize("reason", FLOAT_LAYERS)
def test_explain_says_why_a_layer_runs_in_floats(reason):
    feed = {"x": noise(1, 64, 4, 64)}
    model, _ = model_of([FLOAT_LAYERS[reason]], feed, 21)
    (layer,) = explained(model)["float_layers"]
    assert reason in layer["reason"]
    assert agree.relative_error(run(model, feed), onnxruntime_outputs(model, feed)) < 1e-5


def test_a_dynamic_range_has_both_ends_or_one(device):
    calls = [op("DynamicQuantizeLinear", x, outputs=3) for x in ("x", op("Relu", "x"), op("Neg", op("Abs", "x")))]
    Table({"x": "N 70"}, calls, [{"N": 1}, {"N": 130}]).check(device)


def test_a_range_comes_from_the_kernel_that_stores_the_tensor(gpu, monkeypatch):
    """A run's peaks owe nothing to the larger ones of the run before, nor to rows past the end of a tile."""
    monkeypatch.setenv("STEPPE_POISON", "1")
    producers = [
        op("Sub", f32(3), op("MatMul", op("Abs", "x"), np.abs(noise(40, 70)))),
        op("Sin", "x"),
        op("LayerNormalization", "x", noise(40)),
    ]
    model, _ = model_of(
        [op("DynamicQuantizeLinear", x, outputs=3) for x in producers], {"x": (np.float32, ["N", 40])}, 21
    )
    del model.graph.output[0::3]
    feeds = [{"x": noise(rows, 40) * f32(scale)} for rows, scale in [(131, 1), (131, 0.01), (131, -0.1), (1, 1)]]
    check(model, feeds, gpu, reference=onnx_reference_outputs, rtol=1e-5, atol=0)
    assert kinds(explained(model))["row"] == 1


def test_dynamic_layers_need_no_kernel_for_their_scales(gpu):
    layer = """codes{0}, scale{0}, zero{0} = DynamicQuantizeLinear(x{0})
        sums{0} = ConvInteger<pads=[1,1,1,1], group={2}>(codes{0}, w{0}, zero{0})
        floats{0} = Cast<to=1>(sums{0})  both{0} = Mul(scale{0}, step)  y{0} = Mul(floats{0}, both{0})
        x{1} = {3}(y{0})"""
    layers = [(1, "Relu"), (32, "Identity"), (1, "Identity")]
    body = " ".join(layer.format(i, i + 1, *parts) for i, parts in enumerate(layers))
    weights = {f"w{i}": codes(i8, 32, 32 // groups, 3, 3, seed=i) // 2 for i, (groups, _) in enumerate(layers)}
    model = model_from_text(
        f"g (float[N,32,9,7] x) => (x3) {{ x0 = Sin(x) {body} }}", 21, weights | {"step": f32(0.003)}
    )
    # Element kernels clear the peaks, take the sine, quantise three times, and convolve depthwise.
    assert kinds(explained(model)) == {"conv": 2, "element": 1 + 1 + 3 + 1}
    feed = {"x": noise(3, 32, 9, 7)}
    assert agree.relative_error(run(model, feed, gpu), onnx_reference_outputs(model, feed)) < 2e-3


def test_the_range_of_halves_is_that_of_their_stored_values(gpu):
    x = noise(300).astype(np.float16)
    widened = op("Cast", op("Mul", "x", "x"), to=1)
    model, _ = model_of([op("DynamicQuantizeLinear", widened, outputs=3)], {"x": x}, 21)
    assert run(model, {"x": x}, gpu)[1] == np.float32((x * x).max()) / np.float32(255)


def test_a_range_keeps_a_nan(gpu):
    x = noise(300)
    x[201] = np.nan
    model, _ = model_of([op("DynamicQuantizeLinear", op("Sin", "x"), outputs=3)], {"x": x}, 21)
    assert np.isnan(run(model, {"x": x}, gpu)[1])


def test_codes_saturate_and_ties_go_to_the_even_one(device):
    x = f32([np.nan, np.inf, -np.inf, 3e38, -3e38, 0.5, 1.5, 2.5, -0.5, 254.5, 255.5, 70000] * 3)
    model, _ = model_of([op("QuantizeLinear", "x", f32(1), u8(0))], {"x": x}, 21)
    assert run(model, {"x": x}, device)[0].tolist() == [0, 255, 0, 255, 0, 0, 2, 2, 0, 254, 255, 255] * 3
