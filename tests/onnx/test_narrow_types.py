"""int4, the 8-bit floats and their kin, against ml_dtypes. ONNX's own cases are in test_node_cases.py."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

import steppe
from operator_cases import f32, i64, is_emulated, model_of, noise, op
from steppe import errors
from support import assert_close, model_from_nodes, open_session, raises, run

FLOATS = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"]
INTEGERS = ["int4", "uint4", "int2", "uint2"]
EMULATED = ("int4", "float8_e4m3fn")


def type_of(name, device="cpu"):
    if is_emulated(device) and name not in EMULATED:
        pytest.skip("not in an emulated GPU's sample")
    return np.dtype(getattr(ml_dtypes, name))


def every_number(dtype):
    bits = (ml_dtypes.iinfo if "int" in dtype.name else ml_dtypes.finfo)(dtype).bits
    return np.arange(2**bits, dtype=np.uint8).view(dtype)


def cast_model(x, to, **attributes):
    node = helper.make_node("Cast", ["x"], ["y"], to=helper.np_dtype_to_tensor_dtype(np.dtype(to)), **attributes)
    return model_from_nodes([node], {"x": x}, {"y": (to, x.shape)}, opset=25)


def assert_same_numbers(got, expected):
    assert got.dtype == expected.dtype
    got, expected = got.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS, "float8_e8m0fnu"])
def test_every_code_is_decoded_and_encoded(device, name):
    x = every_number(type_of(name, device))
    assert_same_numbers(run(cast_model(x, np.float32), {"x": x}, device)[0], x.astype(np.float32))
    assert_same_numbers(run(cast_model(f32(x), x.dtype, saturate=0), {"x": f32(x)}, device)[0], x)


@pytest.mark.parametrize("name", FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_floats_round_to_nearest_even(device, name, saturate):
    dtype = type_of(name, device)
    numbers = np.unique(f32(every_number(dtype)))
    numbers = numbers[np.isfinite(numbers)]
    edges = np.concatenate([numbers, (numbers[1:] + numbers[:-1]) / 2, numbers[[0, -1]] * f32([1.02, 1.2])])
    x = np.concatenate([edges, np.nextafter(edges, np.inf), np.nextafter(edges, -np.inf), f32([1e30, -np.inf, -1e-30])])
    expected = (np.clip(x, numbers[0], numbers[-1]) if saturate or "float4" in name else x).astype(dtype)
    assert_same_numbers(run(cast_model(x, dtype, saturate=saturate), {"x": x}, device)[0], expected)


@pytest.mark.parametrize("name", [*FLOATS, *INTEGERS])
def test_blocked_weights_and_activations(device, name):
    dtype = type_of(name, device)
    numbers = every_number(dtype)
    numbers = numbers[np.abs(f32(numbers)) <= 16]
    weights = np.random.default_rng(0).choice(numbers, (7, 3))
    scales = f32([[0.5, 1, 2], [0.25, 4, 1]])
    zeros = np.resize(numbers[:2], (2, 3)) if name in INTEGERS else np.zeros((2, 3), dtype)
    wide = op("DequantizeLinear", weights, scales, zeros, axis=0, block_size=4)
    moved = op("Cast", op("Concat", op("Transpose", weights), op("Reshape", weights, i64([3, 7])), axis=0), to=1)
    rounded = op("QuantizeLinear", "x", scales, zeros, axis=0, block_size=4)
    calls = [wide, moved, op("DequantizeLinear", rounded, scales, zeros, axis=0, block_size=4)]
    x = noise(7, 3) * 4
    scale, zero = (np.repeat(f32(one), 4, 0)[:7] for one in (scales, zeros))
    limits = np.nanmin(f32(numbers)), np.nanmax(f32(numbers))
    if name in INTEGERS:
        steps = np.clip(np.rint(x / scale) + zero, *limits)
    else:
        steps = f32(np.clip(x / scale, *f32([-1, 1]) * f32(ml_dtypes.finfo(dtype).max)).astype(dtype))
    expected = [
        (f32(weights) - zero) * scale,
        f32(np.concatenate([weights.T, weights.reshape(3, 7)])),
        (steps - zero) * scale,
    ]
    assert_close(run(model_of(calls, {"x": x}, 25)[0], {"x": x}, device), expected, rtol=0, atol=0)


def dequantising_model(**attributes):
    call = op("DequantizeLinear", np.arange(-7, 8).astype(ml_dtypes.int4), f32([1, 2]), axis=0, **attributes)
    return model_of([call], {}, 21)[0]


def test_weights_may_be_in_the_typed_field_or_in_another_file(tmp_path):
    expected = [f32(np.arange(-7, 8) * np.repeat([1, 2], 8)[:15])]
    model = dequantising_model(block_size=8)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert_close(run(str(tmp_path / "m.onnx"), {}), expected)
    model = dequantising_model(block_size=8)
    model.graph.initializer[0].int32_data.extend(model.graph.initializer[0].raw_data)
    model.graph.initializer[0].ClearField("raw_data")
    assert_close(run(model, {}), expected)


def test_shapes_are_followed_from_narrow_weights(tmp_path):
    summary = steppe.write_shapes(dequantising_model(block_size=8).SerializeToString(), tmp_path / "m.onnx")
    assert not summary["unshaped"]
    (output,) = open_session(str(tmp_path / "m.onnx")).get_outputs()
    assert (output.type, output.shape) == ("tensor(float)", [15])


def test_too_few_bytes_are_an_error_that_names_the_tensor():
    model = dequantising_model(block_size=8)
    model.graph.initializer[0].raw_data = bytes(7)
    with raises(errors.InvalidGraph, 'tensor "constant0": it has 7 bytes of data, but 15 elements of int4 need 8'):
        open_session(model)


def test_too_few_scales_are_an_error_that_names_the_node():
    message = '"DequantizeLinear_0" (opset 21): a scale or zero point has the shape [2], '
    message += "but blocks of 4 along axis 0 need [4]"
    with raises(errors.InvalidGraph, message):
        open_session(dequantising_model(block_size=4))


def test_arithmetic_on_a_narrow_type_is_refused():
    weights = np.zeros(3, ml_dtypes.int4)
    with raises(errors.NotImplemented, 'Add "Add_0" (opset 21): input 0 is int4[3], which this operator cannot take'):
        open_session(model_of([op("Add", weights, weights)], {}, 21)[0])


def test_a_narrow_input_is_declared_and_checked():
    session = open_session(cast_model(np.zeros(2, ml_dtypes.int4), np.float32))
    assert session.get_inputs()[0].type == "tensor(int4)"
    with raises(errors.InvalidArgument, "has type int8, but must be ml_dtypes.int4"):
        session.run(None, {"x": np.zeros(2, np.int8)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64])
def test_a_cast_to_any_integer_saturates(device, dtype):
    if is_emulated(device) and dtype not in (np.uint8, np.int32):
        pytest.skip("not in an emulated GPU's sample")
    limits = np.iinfo(dtype)
    x = f32([np.inf, -np.inf, np.nan, 1e30, -1e30, limits.max + 1.0, limits.min - 1.0, 100.9, -0.9])
    expected = np.array([limits.max, limits.min, 0, limits.max, limits.min, limits.max, limits.min, 100, 0], dtype)
    assert_close(run(cast_model(x, dtype), {"x": x}, device), [expected])
