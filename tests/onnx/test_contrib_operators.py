"""ONNX Runtime's own operators, against its CPU provider, or against a formula where that has no kernel."""

import math

import numpy as np
import pytest
from ml_dtypes import int4, uint4

import steppe
from bench import agree
from operator_cases import EMULATED_CASES, Table, f32, i32, i64, is_emulated, model_of, noise, op, sweep
from steppe import errors
from support import assert_close, onnxruntime_outputs, open_session, raises, random_array, run

MS = "com.microsoft."
u8, i8 = np.uint8, np.int8


def ms(op_type, *inputs, **attributes):
    return op(MS + op_type, *inputs, **attributes)


def codes(*shape, dtype=u8, seed=0, low=0, high=256):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def steps(*shape, seed=0):
    return np.abs(noise(*shape, seed=seed)) / 16 + f32(0.01)


def by_formula(*formulas):
    """A reference in which each formula gives one output from the inputs that it names."""

    def reference(_model, feed):
        names = [one.__code__.co_varnames[: one.__code__.co_argcount] for one in formulas]
        return [f32(one(*(feed[name] for name in own))) for one, own in zip(formulas, names, strict=True)]

    return reference


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def group_norm(x, silu):
    groups = x.reshape(len(x), -1, 2, 4)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    y = y.reshape(x.shape) * SCALE + BIAS
    return y / (1 + np.exp(-y)) if silu else y


def t5_bias(table, queries, keys, bidirectional, farthest):
    ahead = np.arange(keys) - np.arange(queries)[:, None]
    buckets = len(table) // (2 if bidirectional else 1)
    distance, exact = np.abs(ahead) if bidirectional else np.maximum(-ahead, 0), buckets // 2
    far = exact + (np.log2(np.maximum(distance, 1) / exact) / np.log2(farthest / exact) * exact).astype(int)
    bucket = np.where(distance < exact, distance, np.minimum(far, buckets - 1)) + bidirectional * buckets * (ahead > 0)
    return table[bucket].transpose(2, 0, 1)[None]


SCALE, BIAS = noise(8), noise(8, seed=1)
TOKENS = [{"B": 2, "S": 3}, {"B": 1, "S": 1}]
QKV, QKV_BIAS = noise(8, 24) / 3, noise(24)
MASK = i32([[1, 1, 0], [0, 1, 1]])
ANGLES = noise(12, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
TABLES_OF_ROWS = (noise(10, 8), noise(5, 8), noise(2, 8))


def grouped(past, lasts, total, *more, query=("q", "k", "v"), **attributes):
    caches = (f"{past}_key", f"{past}_value") if past else (None, None)
    inputs = (*query, *caches, i32(lasts), i32(total), *more)
    return ms("GroupQueryAttention", *inputs, outputs=3, num_heads=4, kv_num_heads=2, **attributes)


def grouped_inputs(batch, length, **pasts):
    inputs = {name: f"{batch} {length} {width}" for name, width in {"q": 64, "k": 32, "v": 32, "qkv": 128}.items()}
    return inputs | {f"{name}_{part}": f"{batch} 2 {n} 16" for name, n in pasts.items() for part in ("key", "value")}


def n_bits(bits, depth, *more, block=16, **attributes):
    blocks = -(-depth // block)
    weights = (codes(5, blocks, block * bits // 8), steps(5, blocks))
    return ms("MatMulNBits", f"x{depth}", *weights, *more, K=depth, N=5, bits=bits, block_size=block, **attributes)


# fmt: off
TABLES = {
    "activations": Table({"x": "B S 8"}, [
        ms("Gelu", "x"), ms("BiasGelu", "x", BIAS), ms("FastGelu", "x"), ms("FastGelu", "x", BIAS),
        *sweep(MS + "QuickGelu", "x", alpha=[None, 1.0]), ms("Trilu", "x", i64(1), upper=0),
    ], TOKENS),
    "without_cpu_kernels": Table({"x": "B S 8", "image": "B S 2 8", "row": "B 8"}, [
        ms("BiasAdd", "x", BIAS, "x"), ms("BiasSplitGelu", "x", BIAS), op("MemcpyToHost", op("MemcpyFromHost", "x")),
        ms("GemmFastGelu", "x", QKV, QKV_BIAS), ms("NhwcConv", "image", noise(3, 1, 1, 8), noise(3)),
        *sweep(MS + "GroupNorm", "image", SCALE, BIAS, groups=[2], activation=[0, 1]),
        ms("GroupNorm", op("Transpose", "image", perm=[0, 3, 1, 2]), SCALE, BIAS, groups=2, activation=0,
           channels_last=0),
        ms("SkipGroupNorm", "image", SCALE, BIAS, "row", BIAS, groups=2, activation=1, outputs=2),
        *sweep(MS + "RelativePositionBias", noise(32, 2), i64(150), i64(140), max_distance=[128],
           is_bidirectional=[0, 1]),
    ], TOKENS, reference=by_formula(
        lambda x: 2 * x + BIAS, lambda x: (x + BIAS)[..., :4] * gelu((x + BIAS)[..., 4:]), lambda x: x,
        lambda x: (y := x @ QKV + QKV_BIAS) * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2,
        lambda image: image @ noise(3, 1, 1, 8)[:, 0, 0].T + noise(3),
        lambda image: group_norm(image, False), lambda image: group_norm(image, True),
        lambda image: group_norm(image, False).transpose(0, 3, 1, 2),
        lambda image, row: group_norm(image + row[:, None, None] + BIAS, True),
        lambda image, row: image + row[:, None, None] + BIAS,
        lambda: t5_bias(noise(32, 2), 150, 140, False, 128), lambda: t5_bias(noise(32, 2), 150, 140, True, 128))),
    "products": Table({"a": "3 3 3 3", "m": "N 4", "image": "N 2 5 5", "z": "N 3 3 3"}, [
        *sweep(MS + "FusedMatMul", "a", noise(3, 3, 3, 3), alpha=[0.5], transA=[0, 1], transB=[0, 1],
               transBatchA=[0, 1], transBatchB=[0, 1]),
        ms("TransposeMatMul", "m", noise(2, 4), transB=1),
        ms("FusedGemm", "m", noise(3, 4), noise(3), transB=1, alpha=2.0, activation="LeakyRelu", activation_alpha=0.25),
        ms("FusedGemm", "m", noise(4, 3), activation="HardSigmoid", activation_alpha=0.3, activation_beta=0.4),
        *sweep(MS + "FusedConv", "image", noise(3, 2, 3, 3), noise(3), "z", activation=["Relu", "Tanh", "Sigmoid"]),
        *sweep(MS + "FusedConv", "image", noise(3, 2, 3, 3), activation=["Clip", "HardSigmoid"],
               activation_params=[[0.25, 0.5]], pads=[[1, 0, 1, 0]]),
        ms("GridSample", "image", op("Slice", "z", i64([1]), i64([3]), i64([3])), align_corners=1),
        ms("Inverse", op("Add", "a", np.roll(np.eye(3, dtype=np.float32), 1, 0) * 6)),
    ], [{"N": 2}]),
    "normalisations": Table({"x": "B S 8", "skip": "B S 8", "shared": "S 8", "ids": (np.int32, "B S")}, [
        ms("SkipLayerNormalization", "x", "skip", SCALE),
        ms("SkipLayerNormalization", "x", "shared", SCALE, BIAS, noise(8, seed=2), epsilon=0.1),
        ms("SkipLayerNormalization", "x", "skip", SCALE, None, BIAS, outputs=4, unnamed=(1, 2)),
        ms("SkipSimplifiedLayerNormalization", "x", "skip", SCALE, BIAS, outputs=4, unnamed=(1, 2)),
        op("SimplifiedLayerNormalization", "x", SCALE, outputs=2, epsilon=0.1),
        ms("EmbedLayerNormalization", "ids", None, *TABLES_OF_ROWS[:2], None, SCALE, BIAS, outputs=2),
        ms("EmbedLayerNormalization", "ids", op("Mod", "ids", i32(2)), *TABLES_OF_ROWS, SCALE, BIAS,
           op("Mod", "ids", i32(2)), op("Mod", "ids", i32(5)), outputs=3),
        ms("QEmbedLayerNormalization", "ids", op("Mod", "ids", i32(2)), codes(10, 8), codes(5, 8), codes(2, 8),
           codes(8), codes(8, seed=1), op("Mod", "ids", i32(2)), *f32([0.1, 0.2, 0.3, 0.01, 0.02]),
           *u8([100, 110, 120, 130, 140]), outputs=2),
    ], TOKENS),
    "attention": Table({"x": "B S 8", "past": "2 B 2 P 4", "bias": "1 2 S S", "bytes": (u8, "B S 8")}, [
        *[ms("Attention", "x", QKV, QKV_BIAS, mask, num_heads=2, unidirectional=causal)
          for mask in (None, i32([3, 2]), i32([3, 2, 0, 1]), MASK,
                       codes(2, 3, 3, dtype=np.int32, high=2) | i32([1, 0, 0]))
          for causal in (0, 1) if not causal or mask is None or mask.shape in ((2,), (2, 3, 3))],
        ms("Attention", "x", QKV, QKV_BIAS, MASK, None, "bias", num_heads=2, scale=0.3, mask_filter_value=-2.0),
        ms("Attention", "x", QKV, QKV_BIAS, num_heads=2, qkv_hidden_sizes=[6, 6, 12]),
        *sweep(MS + "Attention", "x", QKV, QKV_BIAS, None, "past", outputs=2, num_heads=[2], unidirectional=[0, 1]),
        ms("QAttention", "bytes", codes(8, 24, dtype=i8, low=-9, high=9), QKV_BIAS, f32(0.1), steps(24), MASK, u8(4),
           np.zeros(24, i8), num_heads=2),
    ], [{"B": 2, "S": 3, "P": 2}, {"B": 2, "S": 3, "P": 0}]),
    "multi_head_attention": Table(
        {"q": "B S 8", "k": "B L 8", "v": "B L 8", "heads": "B 2 L 4", "past": "B 2 P 4", "bias": "B 1 S L"}, [
        ms("MultiHeadAttention", "q", "k", "v", num_heads=2),
        ms("MultiHeadAttention", "q", "k", "v", QKV_BIAS, MASK, "bias", num_heads=2, scale=0.25),
        ms("MultiHeadAttention", "q", "k", "v", None, i32([2, 3]), num_heads=4),
        ms("MultiHeadAttention", "q", "heads", "heads", QKV_BIAS * (np.arange(24) < 8), num_heads=2),
        *sweep(MS + "MultiHeadAttention", "q", "q", "q", QKV_BIAS, None, None, "past", "past", outputs=3, num_heads=[2],
               unidirectional=[0, 1]),
    ], [{"B": 2, "S": 4, "L": 3, "P": 2}, {"B": 2, "S": 1, "L": 3, "P": 5}]),
    "grouped_prompt": Table(grouped_inputs(2, 5, empty=0), [
        grouped("empty", [4, 4], 5), grouped("", [4, 4], 5, softcap=2.0, scale=0.5),
        grouped("empty", [4, 4], 5, local_window_size=2), grouped("empty", [4, 4], 5, smooth_softmax=1),
        grouped("empty", [4, 4], 5, None, None, None, noise(2, 1, 5, 5), noise(4)),
        grouped("empty", [4, 4], 5, COS, SIN, do_rotary=1, query=("qkv", None, None)),
        grouped("empty", [4, 4], 5, causal=0),
        grouped("empty", [4, 4], 5, COS, SIN, i64([[3, 4, 5, 6, 7], [0, 1, 2, 3, 4]]), do_rotary=1,
                rotary_interleaved=1),
    ]),
    "grouped_step": Table(grouped_inputs("B", 1, past="P", roomy=9), [
        grouped("past", [4, 4], 5), grouped("past", [4, 2], 5, COS, SIN, do_rotary=1),
        grouped("roomy", [1, 6], 7, local_window_size=3),
    ], [{"B": 2, "P": 4}]),
    "grouped_chunk": Table(grouped_inputs(1, 3, past=4), [
        grouped("past", [6], 7, COS, SIN, do_rotary=1), grouped("past", [6], 7, local_window_size=4),
    ]),
    "rotary": Table({"x": "B S 32", "heads": "B 2 S 16", "ids": (np.int64, "B S")}, [
        *sweep(MS + "RotaryEmbedding", "x", "ids", COS, SIN, interleaved=[0, 1]),
        ms("RotaryEmbedding", "heads", i64([3]), COS, SIN),
        ms("RotaryEmbedding", "x", "ids", COS[:, :2], SIN[:, :2], num_heads=2, rotary_embedding_dim=4),
    ], TOKENS),
    "packed_weights": Table({"x32": "N 32", "x40": "2 N 40", "ids": (np.int64, "N 2")}, [
        *[n_bits(bits, depth) for bits in (2, 4, 8) for depth in (32, 40)],
        n_bits(4, 40, codes(5, 2)), n_bits(8, 40, codes(5, 3), None, noise(5)), n_bits(4, 40, steps(5, 3) * 64),
        n_bits(4, 32, None, codes(32, dtype=np.int32, high=2)), n_bits(4, 40, block=32),
        *sweep(MS + "MatMulBnb4", "x40", codes(100), steps(13), K=[40], N=[5], block_size=[16], quant_type=[0, 1]),
        *[ms("GatherBlockQuantized", codes(10, 40, dtype=dtype, low=low, high=low + 16), "ids", steps(10, 3), *zero,
             block_size=16)
          for dtype, low in ((int4, -8), (uint4, 0)) for zero in ([], [codes(10, 3, dtype=dtype, high=8)])],
        ms("GatherBlockQuantized", codes(32, 3, dtype=int4, high=8), "ids", steps(2, 3), block_size=16,
           quantize_axis=0),
        ms("GatherBlockQuantized", codes(32, 10, dtype=int4, high=8), "ids", steps(2, 10), block_size=16,
           quantize_axis=0, gather_axis=1),
        *[ms("GatherBlockQuantized", codes(10, 6 * bits), "ids", steps(10, 3), *zero, block_size=16, bits=bits)
          for bits in (4, 8) for zero in ([], [codes(10, -(-3 * bits // 8))])],
    ], [{"N": 3}, {"N": 1}]),
    "quantised_products": Table({"x": "N 8", "a": (u8, "N 8")}, [
        ms("DynamicQuantizeMatMul", "x", codes(8, 5), f32(0.01), u8(120)),
        ms("DynamicQuantizeMatMul", "x", codes(8, 5, dtype=i8, low=-60, high=60), steps(5), None, noise(5)),
        ms("MatMulIntegerToFloat", "a", codes(8, 5), f32(0.1), steps(5), u8(3), codes(5), noise(5)),
        ms("QGemm", "a", f32(0.1), u8(3), codes(5, 8), steps(5), codes(5), i32([9, -7, 500, 0, 1]), transB=1,
           alpha=0.5),
        ms("QGemm", "a", f32(0.1), u8(3), codes(8, 5), f32(0.0123), u8(128), None, f32(0.0371), u8(100)),
        ms("DequantizeLinear", ms("QuantizeLinear", "x", steps(8), codes(8), axis=1), steps(8), codes(8), axis=1),
    ], [{"N": 3}]),
    "quantised_maps": Table(
        {"a": codes(2, 4, 4, 3), "b": codes(4, 3), "s": codes(2, 5, dtype=i8, low=-128, high=128)}, [
        *[ms(name, "a", f32(0.0213), u8(120), "b", f32(0.0347), u8(99), f32(0.0771), u8(128))
          for name in ("QLinearAdd", "QLinearMul")],
        ms("QLinearAdd", "s", f32(0.0213), i8(0), "s", f32(0.0347), i8(-3), f32(0.0471), i8(7)),
        ms("QLinearSigmoid", "a", f32(0.03), u8(120), f32(1 / 256), u8(0)),
        ms("QLinearLeakyRelu", "s", f32(0.0311), i8(5), f32(0.0273), i8(-9), alpha=0.21),
        *sweep(MS + "QLinearGlobalAveragePool", "a", f32(0.0311), u8(9), f32(0.0273), u8(3), channels_last=[0, 1]),
        *sweep(MS + "QLinearAveragePool", "a", f32(0.0311), u8(9), f32(0.0273), u8(3), kernel_shape=[[2, 2]],
               pads=[[1, 0, 0, 1]], count_include_pad=[0, 1], channels_last=[0, 1]),
        *sweep(MS + "QLinearSoftmax", "a", f32(0.03), u8(9), f32(1 / 256), u8(0), axis=[2], opset=[11, 13]),
        ms("QLinearConcat", f32(0.0273), u8(100), "a", f32(0.0311), u8(9), "a", f32(0.0273), u8(100), axis=1),
        ms("QLinearWhere", codes(4, 3) > 99, "a", f32(0.0311), u8(9), "b", f32(0.0113), u8(7), f32(0.0273), u8(3)),
    ]),
}
# fmt: on


@pytest.mark.parametrize("name", TABLES)
def test_a_table_of_contrib_operators(device, name):
    table = TABLES[name]
    # A formula belongs to an output by its place, so those tables cannot be sampled.
    table.check(device, emulated_cases=EMULATED_CASES if table.reference is onnxruntime_outputs else len(table.calls))


def fused_attention_calls(dtype):
    """With heads of 32, for which a GPU has a kernel."""
    cos, sin = (table(noise(12, 16)).astype(dtype) for table in (np.cos, np.sin))
    weights, bias, sinks = (noise(*shape).astype(dtype) / 8 for shape in ((64, 192), (192,), (2,)))
    cache = ("past", "past", i32([7, 7]), i32(8), cos, sin, None, None, sinks)
    return [
        ms("Attention", "x", weights, bias, i32([1, 1]), num_heads=2),
        ms("MultiHeadAttention", "x", "memory", "memory", bias, MASK, num_heads=2),
        ms("GroupQueryAttention", "packed", None, None, *cache, outputs=3, num_heads=2, kv_num_heads=1, do_rotary=1),
    ]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_each_attention_is_one_kernel_and_right(device, dtype):
    if is_emulated(device) and dtype == np.float32:
        pytest.skip("not in an emulated GPU's sample")
    shapes = {"x": (2, 1, 64), "memory": (2, 3, 64), "packed": (2, 1, 128), "past": (2, 1, 7, 32)}
    feed = {name: noise(*shape).astype(dtype) for name, shape in shapes.items()}
    declared = {
        name: (dtype, ["B", f"{name}_length" if len(shape) == 3 else 1, *shape[2:]]) for name, shape in shapes.items()
    }
    model, _ = model_of(fused_attention_calls(dtype), declared, 21)
    plan = steppe.explain(model.SerializeToString(), target="sm_90")
    assert [kernel["kind"] for kernel in plan["kernels"]].count("attention") == 3
    exact, _ = model_of(fused_attention_calls(np.float32), {name: f32(array) for name, array in feed.items()}, 21)
    expected = onnxruntime_outputs(exact, {name: f32(array) for name, array in feed.items()})
    got = [f32(output) for output in run(model, feed, device)]
    assert agree.relative_error(got, expected) <= (1e-5 if dtype == np.float32 else 3e-3)


def test_packed_heads_are_the_same_as_separate_ones():
    q, k, v = (noise(2, 3, 2, 4, seed=seed) for seed in range(3))
    flat = [x.reshape(2, 3, 8) for x in (q, k, v)]
    forms = [flat, [np.stack([q, k, v], 3)], [flat[0], np.stack([k, v], 3)]]
    model, _ = model_of([ms("MultiHeadAttention", *form, num_heads=2) for form in forms], {}, 21)
    separate, *packed = run(model, {})
    assert_close(packed, [separate] * 2)


def test_a_padded_prompt_gives_onnxruntimes_rows_for_its_tokens():
    table = Table(grouped_inputs(2, 5, empty=0), [grouped("empty", [2, 4], 5, COS, SIN, do_rotary=1)])
    model, _ = model_of(table.calls, table.declared({}), 21)
    got, expected = run(model, table.feed({})), onnxruntime_outputs(model, table.feed({}))
    assert_close(
        [got[0][0, :3], got[0][1], got[1][0, :, :3]], [expected[0][0, :3], expected[0][1], expected[1][0, :, :3]]
    )


@pytest.mark.parametrize("scales", [(2,), (2, 16)])
def test_a_quantised_lstm_is_nearer_to_the_float_one_than_onnxruntimes(device, scales):
    w, r = (codes(2, rows, 16, dtype=i8, low=-60, high=60) for rows in (6, 4))
    scale, zero, bias = steps(*scales) / 8, np.zeros(scales, i8), noise(2, 32)
    common = {"hidden_size": 4, "direction": "bidirectional", "outputs": 3}
    quantised = ms("DynamicQuantizeLSTM", "x", w, r, bias, *[None] * 4, scale, zero, scale, zero, **common)
    plain = op("LSTM", "x", *((one * scale.reshape(2, 1, -1)).transpose(0, 2, 1) for one in (w, r)), bias, **common)
    feed = {"x": noise(5, 3, 6)}
    model, float_model = (model_of([call], feed, 21)[0] for call in (quantised, plain))
    # The state's 8 bits are the only difference.
    assert_close(run(model, feed, device), onnxruntime_outputs(model, feed), rtol=0, atol=5e-3)
    assert_close(run(model, feed, device), onnxruntime_outputs(float_model, feed), rtol=0, atol=2e-2)


# fmt: off
MALFORMED = [
    (ms("MatMulNBits", "x", codes(5, 2, 7), steps(10), K=32, N=5, block_size=16),
     "there are 70 bytes of weights, but the attributes need 80"),
    (ms("MatMulNBits", "x", codes(5, 2, 8), steps(9), K=32, N=5, block_size=16),
     "there are 9 scales, but the attributes need 10"),
    (ms("MatMulNBits", "x", codes(5, 2, 8), steps(10), codes(4), K=32, N=5, block_size=16), "4 bytes of zero points"),
    (ms("MatMulNBits", "x", noise(5, 2, 8), steps(10), K=32, N=5, block_size=16),
     "packed codes are float32, but must be uint8"),
    (ms("MatMulNBits", "x", codes(5, 2, 8), steps(10), K=32, N=5, block_size=0), "block_size is 0"),
    (ms("MatMulNBits", "x", codes(5, 1, 8), steps(5), K=16, N=5, block_size=16),
     "has 32 columns, but the second has 16 rows"),
    (ms("MatMulBnb4", "x", codes(80), steps(9), K=32, N=5, block_size=16, quant_type=1), "there are 9 scales"),
    (ms("MatMulBnb4", "x", codes(80), steps(10), K=32, N=5, block_size=16, quant_type=2), "quant_type is 2"),
    (ms("GatherBlockQuantized", codes(4, 16), i64([0]), steps(4, 3), block_size=16),
     "the scales have extent 3 on axis 1, but need 2"),
    (ms("Attention", "x", noise(32, 25), num_heads=2), "take 24 columns, but the weight has 25"),
    (ms("Attention", "x", noise(32, 24), num_heads=3), "does not split evenly"),
    (ms("Attention", "x", noise(32, 24), None, i32([1, 2, 3]), num_heads=2), "the mask has 3 entries"),
    (ms("GroupQueryAttention", "x", "x", "x", None, None, i32([2]), i32(9), num_heads=2, kv_num_heads=2),
     "total_sequence_length is 9"),
    (ms("SkipLayerNormalization", "x", noise(1, 3, 31), noise(32)), "31"),
]
# fmt: on


@pytest.mark.parametrize(("call", "message"), MALFORMED, ids=lambda value: str(value)[:40])
def test_a_malformed_node_is_named(call, message):
    model, _ = model_of([call], {"x": noise(1, 3, 32)}, 21)
    with raises(errors.InvalidGraph, message) as caught:
        open_session(model)
    assert f'"{call.op_type.removeprefix(MS)}_0"' in str(caught.value)


@pytest.mark.parametrize("last", [-1, 5])
def test_a_length_outside_the_cache_fails_the_run(device, last):
    call = ms("GroupQueryAttention", "x", "x", "x", "past", "past", "last", i32(5), num_heads=2, kv_num_heads=2)
    feed = {"x": random_array((1, 1, 32)), "past": random_array((1, 2, 4, 16)), "last": i32([last])}
    with raises(errors.SteppeError, "GroupQueryAttention_0"):
        run(model_of([call], feed, 21)[0], feed, device)
