"""Operators on bits, packed weights, n-grams and groups, beyond what ONNX's node cases reach."""

import ml_dtypes
import numpy as np
import pytest
from onnx import defs, helper

from operator_cases import Table, f32, i64, is_emulated, model_of, noise, op, sweep
from steppe import errors
from support import assert_close, open_session, raises, run
from support import onnx_reference_outputs as evaluator

BLOCKS = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}
K_BLOCKS = {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292}
PACKINGS = [{"bits": bits} for bits in (1, 3, 4, 7, 8)] + [
    {"radix": radix, "group_size": size} for radix, size in ((3, 5), (5, 3), (3, 39), (2, 33))
]
POOL = {"pool_int64s": [2, 3, 5, 1, 2, 2, 2, 4, 0, 1, 2, 3], "ngram_counts": [0, 3, 9]}


def finite_bytes(count):
    """Random, but no exponent is all ones, so that whichever bytes are scales give finite numbers."""
    return np.random.default_rng(count).integers(0, 256, count, np.uint8) & ~(np.arange(count) % 2 * 0x40).astype("u1")


def codes(packing):
    return op("Mod", "x", np.uint8(min(packing.get("radix") or 2 ** packing["bits"], 255)))


TABLES = {
    "packing": Table(
        {"x": (np.uint8, "N M")},
        [
            call
            for index, packing in enumerate(PACKINGS)
            for words in [op("Pack", codes(packing), output_type=[2, 12][index % 2], axis=index % 3 - 1, **packing)]
            for count in [op("Gather", op("Shape", "x"), i64(index % 3 - 1))]
            for call in (words, op("Unpack", words, count, axis=index % 3 - 1, **packing))
        ],
        [{"N": 7, "M": 45}, {"N": 1, "M": 1}, {"N": 0, "M": 3}],
        opset=29,
        reference=evaluator,
    ),
    "packed_weights": Table(
        {name: finite_bytes(4 * size) for name, size in (BLOCKS | K_BLOCKS).items()},
        [
            op("DequantizePacked", name, format=f"gguf:{name}", shape=[2, 64 if name in BLOCKS else 512])
            for name in BLOCKS | K_BLOCKS
        ],
        opset=29,
        reference=evaluator,
    ),
    "running_log_sum_exp": Table(
        {"x": "N M"},
        sweep("LogCumSumExp", op("Mul", "x", f32(300)), axis=[0, -1]),
        [{"N": 2, "M": 1100}, {"N": 70, "M": 1}, {"N": 0, "M": 4}],
        opset=29,
        reference=evaluator,
    ),
    "ngrams": Table(
        {"x": (np.int64, "N M")},
        sweep(
            "TfIdfVectorizer",
            op("Mod", "x", i64(6)),
            mode=["TF", "IDF", "TFIDF"],
            min_gram_length=[1, 2],
            max_gram_length=[3],
            max_skip_count=[0, 4],
            ngram_indexes=[[6, 0, 1, 2, 4, 3, 5]],
            weights=[[1.0, 2, 3, 4, 5, 6, 7]],
            **{name: [value] for name, value in POOL.items()},
        ),
        [{"N": 3, "M": 150}, {"N": 2, "M": 2}],
    ),
    "groups": Table(
        {"x": "M 5", "g": (np.int64, "M 2"), "w": "10 5 3"},
        [op("GroupedMatMul", "x", "w", "g", noise(10, 3))],
        [{"M": 2}, {"M": 40}, {"M": 0}],
        opset=29,
        reference=lambda _, f: [np.einsum("mk,mskn->msn", f["x"], f["w"][f["g"]]) + noise(10, 3)[f["g"]]],
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_operators_match_the_reference(device, name):
    if is_emulated(device) and name in ("running_log_sum_exp", "groups"):
        pytest.skip("not in an emulated GPU's sample")
    if TABLES[name].opset > defs.onnx_opset_version():
        pytest.skip(f"the installed onnx has no reference for opset {TABLES[name].opset}")
    TABLES[name].check(device, emulated_cases=1)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_bit_cast_is_exact_at_every_exponent(device, dtype):
    if is_emulated(device) and dtype is not np.float32:
        pytest.skip("not in an emulated GPU's sample")
    info, unsigned = ml_dtypes.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    powers = np.arange(2 ** (info.nexp + 1), dtype=unsigned) << unsigned.type(info.nmant)
    random = np.frombuffer(np.random.default_rng(0).bytes(1 << 16), unsigned)
    bits = np.concatenate([powers, powers - unsigned.type(1), powers + unsigned.type(1), random])
    with np.errstate(invalid="ignore"):
        bits = bits[~np.isnan(bits.view(dtype))]
    feed = {"bits": bits, "floats": bits.view(dtype)}
    calls = [
        op("BitCast", name, to=helper.np_dtype_to_tensor_dtype(feed[other].dtype))
        for name, other in (("bits", "floats"), ("floats", "bits"))
    ]
    floats, integers = run(model_of(calls, feed, 26)[0], feed, device)
    assert_close([floats.view(unsigned), integers], [bits, bits])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (op("BitCast", "x", to=1), "uint8 and float32 differ in width"),
        (op("Pack", "x", bits=9), "bits is 9"),
        (op("Pack", "x", radix=3, group_size=40), "do not fit in 63 bits"),
        (op("Unpack", "x", i64(5), bits=3), "there are 18 words, but the count needs 2"),
        (op("DequantizePacked", "x", format="gguf:iq1_s", shape=[256]), 'the format "gguf:iq1_s" is not supported'),
        (op("DequantizePacked", "x", format="gguf:q4_0", shape=[64]), "18 bytes, but the shape needs 36"),
    ],
    ids=repr,
)
def test_an_impossible_node_fails_the_load(call, message):
    with raises(errors.SteppeError, message):
        open_session(model_of([call], {"x": (np.uint8, [18])}, 29)[0])
