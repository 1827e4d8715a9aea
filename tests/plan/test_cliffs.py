"""Graphs that are right by any plan, and many times slower by the obvious one."""

import numpy as np
import pytest

import steppe
from operator_cases import i64, model_of, noise, op
from support import check

PICTURE = {"x": (np.float32, ["N", 64, "H", "W"])}


def kernels_of(call, inputs):
    model, _ = model_of([call], inputs, 20)
    return steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]


def test_samples_are_taken_in_their_pictures_layout():
    samples = op("Transpose", op("GridSample", "x", "grid"), perm=[0, 2, 3, 1])
    kernels = kernels_of(samples, PICTURE | {"grid": (np.float32, ["N", "H", "W", 2])})
    assert [kernel["output"] for kernel in kernels] == ["float32[N,64,H,W]", "float32[N,H,W,64]"]


def test_a_depthwise_convolution_keeps_any_planar_order():
    call = op("Conv", op("Transpose", "x", perm=[0, 1, 3, 2]), noise(64, 1, 3, 3), group=64, pads=[1] * 4)
    assert kernels_of(call, PICTURE)[0]["output"].startswith("float32[N,64,H,W")


def test_a_repeated_row_is_not_cut_into_chunks():
    kernels = kernels_of(op("ReduceMean", op("Concat", "x", "x", axis=3), i64([3])), PICTURE)
    assert [kernel["kind"] for kernel in kernels] == ["row"]


def test_an_epilogue_reads_the_indices_of_a_resize():
    """Computing them takes two 64-bit divisions for each vector."""
    enlarged = op("Resize", "small", None, None, op("Shape", "x"))
    call = op("Add", op("Conv", "x", noise(64, 64, 1, 1)), enlarged)
    outputs = [kernel["output"] for kernel in kernels_of(call, PICTURE | {"small": (np.float32, ["N", 64, "h", "w"])})]
    assert sum(output.startswith("int64") for output in outputs) == 2


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_gram_matrix_copies_its_operand_once(gpu, precision):
    call = op("MatMul", op("Transpose", "x", perm=[0, 2, 1]), "x")
    inputs = {"x": (np.float32, ["N", "L", 136])}
    assert [kernel["kind"] for kernel in kernels_of(call, inputs)] == ["element", "matmul"]
    feeds = [{"x": noise(2, length, 136) / 8} for length in (37, 8, 0)]
    check(model_of([call], inputs, 20)[0], feeds, gpu, precision, rtol=5e-3, atol=5e-3)
