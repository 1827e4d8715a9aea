"""The shorter formulas that a GPU's kernels use for activations, and the tensors that it keeps in halves."""

import math

import numpy as np
import pytest

from operator_cases import f32, model_of, noise, op
from support import assert_close, onnxruntime_outputs, open_session

EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)
ONE, HALF, ROOT_2 = np.float16(1), np.float16(0.5), np.float16(2**0.5)
STEP = op("Add", op("Erf", op("Div", "x", ROOT_2)), ONE)


def erf_gelu(x, root=2**0.5):
    return x / 2 * np.vectorize(math.erfc)(-x / root)


def tanh_gelu(x):
    return x / (1 + np.exp(-2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))


CASES = {
    "the operator": (op("Gelu", "x"), erf_gelu),
    "halved last": (op("Mul", op("Mul", "x", STEP), HALF), lambda x: erf_gelu(x, float(ROOT_2))),
    "halved first": (op("Mul", STEP, op("Mul", HALF, "x")), lambda x: erf_gelu(x, float(ROOT_2))),
    "not halved": (op("Mul", op("Mul", "x", STEP), np.float16(0.25)), lambda x: erf_gelu(x, float(ROOT_2)) / 2),
    "by tanh": (op("Gelu", "x", approximate="tanh"), tanh_gelu),
    "sigmoid": (op("Sigmoid", "x"), lambda x: 1 / (1 + np.exp(-x))),
}


@pytest.mark.parametrize("name", CASES)
def test_every_half_gets_its_activation(device, name):
    call, formula = CASES[name]
    # At minus infinity the formulas give NaN, and their limit is 0.
    x = EVERY_HALF[~np.isneginf(EVERY_HALF)]
    (got,) = open_session(model_of([call], {"x": x}, 21)[0], device, "tf32").run(None, {"x": x})
    with np.errstate(all="ignore"):
        expected = formula(x.astype(np.float64))
    np.testing.assert_allclose(got, expected, rtol=2**-11 + 1e-5, atol=1e-5)


def test_every_half_gets_its_silu(gpu):
    """The formula's error is absolute: for a negative x, it takes the difference of two near numbers."""
    x = EVERY_HALF[np.isfinite(EVERY_HALF)]
    model, _ = model_of([op("Mul", "x", op("Sigmoid", "x"))], {"x": x}, 21)
    (got,) = open_session(model, gpu, "tf32").run(None, {"x": x})
    with np.errstate(over="ignore"):
        expected = x / (1 + np.exp(-x.astype(np.float64)))
    np.testing.assert_allclose(got, expected, rtol=2**-11 + 1e-5, atol=1e-4)


def norm(x):
    return op("LayerNormalization", x, np.ones(32, np.float32))


def mixed(x):
    return op("MatMul", x, noise(32, 32) / 6)


def test_a_sum_between_norms_reads_halves_but_keeps_its_range(gpu):
    stream = norm(mixed("x"))
    model, _ = model_of(
        [norm(op("Add", stream, op("Mul", mixed(stream), "gain")))], {"x": (np.float32, ["N", 32]), "gain": f32(1)}, 21
    )
    session = open_session(model, gpu, "fp16")
    for gain in (1, 1e6):
        feed = {"x": noise(5, 32), "gain": f32(gain)}
        assert_close(session.run(None, feed), onnxruntime_outputs(model, feed), 0, 1e-2)
    # With no gain, only the rounding of the first norm's result is left between the two.
    (y,) = session.run(None, {"x": noise(5, 32), "gain": f32(0)})
    first = model_of([stream], {"x": (np.float32, ["N", 32])}, 21)[0]
    (rounded,) = [
        x.astype(np.float16).astype(np.float32) for x in open_session(first, gpu, "fp16").run(None, {"x": noise(5, 32)})
    ]
    centred = rounded - rounded.mean(1, keepdims=True)
    assert_close([y], [centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5)], 0, 1e-5)
