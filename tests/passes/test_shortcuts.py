"""The sum of two pointwise convolutions is one."""

import numpy as np
import pytest

import steppe
from conv_blocks import conv, pooled_stem
from operator_cases import is_emulated, model_of, noise, op
from support import check

FEATURES = op("Relu", conv(op("Transpose", "x", perm=[0, 3, 1, 2]), 16, 16))
INPUTS = {"x": (np.float32, ["N", "H", "W", 16])}


def block(stride, outputs=32):
    """The main branch, and the shortcut."""
    middle = op("Relu", conv(FEATURES, 16, 16, (3, 3), strides=[stride, 1], pads=[1] * 4))
    return conv(middle, 16, outputs), conv(FEATURES, 16, outputs, strides=[stride, 1])


def count_convolutions(calls):
    plan = steppe.explain(model_of(calls, INPUTS, 20)[0].SerializeToString(), target="sm_90")
    return sum(kernel["kind"] == "conv" for kernel in plan["kernels"])


@pytest.mark.parametrize("stride", [1, 2])
def test_a_shortcut_joins_the_last_convolution(gpu, stride):
    if is_emulated(gpu) and gpu != f"cuda:{stride - 1}":
        pytest.skip("the emulator takes one stride on each matrix kernel")
    calls = [op("Relu", op("Add", *block(stride)))]
    assert count_convolutions(calls) == 3
    feeds = [{"x": noise(2, 7, 5, 16)}, {"x": noise(1, 4, 1, 16)}]
    check(model_of(calls, INPUTS, 20)[0], feeds, gpu, "tf32", rtol=1e-2, atol=1e-2)


def test_a_shortcut_stays_if_it_has_another_reader_or_copies_would_cost_more():
    main, shortcut = block(1)
    assert count_convolutions([op("Add", main, shortcut), shortcut]) == 4
    assert count_convolutions([op("Add", *block(2, outputs=16))]) == 4


@pytest.mark.parametrize("target", ["sm_89", "sm_90"])
@pytest.mark.parametrize("kind", ["element", "depthwise"])
def test_a_pool_writes_straight_into_the_joined_input(kind, target):
    alone = op("MaxPool", op("Transpose", "x", perm=[0, 3, 1, 2]), kernel_shape=[3, 3], strides=[2, 2])
    pooled = alone if kind == "element" else pooled_stem("picture", 16)
    total = op("Add", conv(op("Relu", conv(pooled, 16, 16)), 16, 32), conv(pooled, 16, 32))
    model, _ = model_of([total], INPUTS | {"picture": (np.float32, ["N", 3, 64, 64])}, 20)
    plan = steppe.explain(model.SerializeToString(), target=target)
    assert [kernel["kind"] for kernel in plan["kernels"]] == [kind, "conv", "conv"]
