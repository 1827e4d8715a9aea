"""Convolutions of one input are one."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv, silu
from operator_cases import is_emulated, model_of, noise, op
from support import check

X = op("Transpose", "x", perm=[0, 3, 1, 2])
INPUTS = {"x": (np.float32, ["N", "H", "W", 40])}


def branch(outputs, activation=silu, **attributes):
    return conv(activation(conv(X, 40, outputs, **attributes)), outputs, 24, (3, 1), pads=[1, 0, 1, 0])


def count_convolutions(calls):
    plan = steppe.explain(model_of(calls, INPUTS, 20)[0].SerializeToString(), target="sm_90")
    return sum(kernel["kind"] == "conv" for kernel in plan["kernels"])


def test_siblings_are_one_convolution(gpu):
    if is_emulated(gpu) and gpu != "cuda:0":
        pytest.skip("the pass is the same on every chip")
    calls = [op("Concat", branch(32), silu(conv(X, 40, 16)), branch(48), axis=1)]
    assert count_convolutions(calls) == 3
    feeds = [{"x": noise(2, 7, 5, 40)}, {"x": noise(1, 1, 3, 40)}]
    check(model_of(calls, INPUTS, 20)[0], feeds, gpu, "tf32", rtol=1e-2, atol=1e-2)


def test_each_sibling_keeps_its_constants(gpu):
    if is_emulated(gpu) and gpu != "cuda:1":
        pytest.skip("the pass is the same on every chip")
    calls = [branch(n, lambda x, n=n: op("Min", x, np.float32(n / 50))) for n in (16, 32)]
    assert count_convolutions(calls) == 3
    check(model_of(calls, INPUTS, 20)[0], {"x": noise(1, 3, 5, 40)}, gpu, "tf32", rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "other",
    [branch(48, lambda x: op("Mul", x, op("Tanh", x))), branch(48, strides=[1, 2]), branch(40)],
    ids=["activation", "window", "alignment"],
)
def test_others_stay_apart(other):
    assert count_convolutions([branch(32), other]) == 4
