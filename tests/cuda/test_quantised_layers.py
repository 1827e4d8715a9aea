"""Layers between QuantizeLinear and DequantizeLinear: their long epilogues are loops, and they share their kernels."""

import numpy as np
import onnx
import pytest

from operator_cases import f32, is_emulated, model_of, op
from support import assert_close, open_session, run_program

RANDOM = np.random.default_rng(0)


def requantised(x, scale, zero_point):
    parameters = f32(scale), np.array(zero_point, np.int8)
    return op("DequantizeLinear", op("QuantizeLinear", x, *parameters), *parameters)


def expected_of(x, scale, zero_point):
    scale = np.float32(scale)
    return (np.clip(np.rint(x / scale) + zero_point, -128, 127) - zero_point) * scale


def with_long_epilogue(weight):
    """The product is of floats, so its two quantisations keep the file's own arithmetic."""
    call = requantised(op("Add", requantised(op("MatMul", "x", weight), 0.25, 3), "residual"), 0.5, -100)
    return model_of([call], {"x": (np.float32, ["m", 40]), "residual": (np.float32, ["m", 200])}, 21)[0]


def compiled_sources(model, folder):
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")
    result = run_program("compile", folder / "model.onnx", "--target", "sm_90", "--cache", folder / "cache")
    assert result.returncode == 0, result.stderr
    return {source.read_text() for source in (folder / "cache").glob("*.cu")}


def test_a_long_epilogue_is_a_loop(tmp_path):
    model = with_long_epilogue(RANDOM.standard_normal((40, 200), np.float32))
    assert any("is_long" in source for source in compiled_sources(model, tmp_path / "long"))


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_a_long_epilogue_finishes_each_column_of_each_tile(gpu, precision, monkeypatch):
    if is_emulated(gpu) and gpu not in ("cuda:0", "cuda:1"):
        pytest.skip("two chips have both kinds of kernel")
    weight, x, residual = (
        RANDOM.integers(-2, 3, shape).astype(np.float32) for shape in [(40, 200), (70, 40), (70, 200)]
    )
    model = with_long_epilogue(weight)
    expected = expected_of(expected_of(x @ weight, 0.25, 3) + residual, 0.5, -100)
    monkeypatch.setenv("STEPPE_TILE", "0")
    session = open_session(model, gpu, precision)
    for tile in (2, 11) if is_emulated(gpu) else range(24):
        monkeypatch.setenv("STEPPE_TILE", str(tile))
        assert_close(session.run(None, {"x": x, "residual": residual}), [expected], 0, 0)


@pytest.mark.parametrize("scale", [0.1, 3.0, 0.0123457, float(np.nextafter(np.float32(2), 0)), 1e-30])
def test_quotients_beside_a_tie_round_as_a_division_does(device, scale):
    ties = (np.arange(-140, 140, dtype=np.float32) + 0.5) * np.float32(scale)
    near = (ties.view(np.int32)[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    x = np.concatenate([near.ravel(), np.float32([0, 1e-45, 3e38, -3e38, np.inf, -np.inf])])
    model, _ = model_of([op("QuantizeLinear", "x", f32(scale), np.array(0, np.int8))], {"x": (np.float32, ["n"])}, 21)
    with np.errstate(over="ignore"):
        expected = np.clip(np.rint(x / np.float32(scale)), -128, 127).astype(np.int8)
    assert np.array_equal(open_session(model, device).run(None, {"x": x})[0], expected)


def test_layers_that_differ_in_their_scales_share_their_kernels(tmp_path):
    def sources_of(layers):
        x = "x"
        for layer in range(layers):
            weight = op("DequantizeLinear", RANDOM.integers(-99, 99, (96, 96), np.int8), f32(0.013 * (layer + 1)))
            x = requantised(op("MatMul", x, weight), 0.17 * (layer + 1), layer + 1)
        return compiled_sources(model_of([x], {"x": (np.float32, ["m", 96])}, 21)[0], tmp_path / str(layers))

    sources = sources_of(3)
    assert sources_of(6) == sources
    assert not any("is_long" in source for source in sources)
