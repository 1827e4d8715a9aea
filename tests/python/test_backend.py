"""The `onnx.backend` adapter."""

import numpy as np
import pytest
from onnx import helper

from operator_cases import f32, i64
from steppe import backend, errors
from support import assert_close, model_from_text, raises

MODEL = model_from_text(
    "g (float[N] a, float[N] b) => (float[N] sum, float[N] gap) { sum = Add(a, b) gap = Sub(a, b) }"
)
A, B = f32([1, 2]), f32([10, 30])


@pytest.mark.parametrize("inputs", [[A, B], (A, B), {"b": B, "a": A}], ids=["list", "tuple", "dict"])
def test_outputs_come_by_position_and_by_name(device, inputs):
    assert backend.supports_device(device.upper())
    loaded = backend.prepare(MODEL, device.upper())
    assert loaded.session.device.startswith(device)
    outputs = loaded.run(inputs)
    assert_close([*outputs, outputs["gap"]], [A + B, A - B, A - B])


def test_a_node_runs_at_its_newest_opset_or_the_one_named():
    assert_close(backend.run_node(helper.make_node("Clip", ["x", "", "high"], ["y"]), [B, f32(20)]), [f32([10, 20])])
    old = helper.make_node("Unsqueeze", ["x"], ["y"], axes=[0])
    assert_close(backend.run_node(old, [i64(3)], opset_version=11), [i64([3])])
    assert_close(backend.run_node(helper.make_node("Mul", ["x", "x"], ["y"]), [A, A]), [np.square(A)])


def test_a_wrong_call_is_named():
    assert not backend.supports_device("TPU")
    with raises(errors.InvalidArgument, "device is 'TPU'"):
        backend.prepare(MODEL, "TPU")
    with raises(errors.InvalidArgument, "1 inputs were given, but the model takes 2"):
        backend.run_model(MODEL, A)
    with raises(errors.NotImplemented, "Unheard"):
        backend.run_node(helper.make_node("Unheard", ["x"], ["y"]), [A])
