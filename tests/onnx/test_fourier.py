"""DFT and STFT against NumPy, at lengths that take each radix, one pass or several, and Bluestein's algorithm."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, is_emulated, model_of, noise, op
from steppe import errors
from support import open_session, raises, random_array, run

# The error's root mean square over the result's: a few roundings.
ALLOWED = {"float16": 1e-3, "float32": 6e-7, "float64": 2e-15}


@pytest.fixture(autouse=True)
def poisoned_arena(monkeypatch):
    monkeypatch.setenv("STEPPE_POISON", "1")


def as_complex(x):
    x = x.astype(np.float64)
    return x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]


def assert_accurate(got, expected, dtype, label=""):
    assert (got.dtype, got.shape) == (dtype, (*expected.shape, 2 if np.iscomplexobj(expected) else 1)), label
    assert np.linalg.norm(as_complex(got) - expected) <= ALLOWED[dtype] * np.linalg.norm(expected), label


def session_of(calls, dtype, shape, device):
    return open_session(model_of(calls, {"x": (dtype, shape)}, 20)[0], device)


ONE_PASS = [1, 2, 3, 8, 35, 400, 2048, 2916, 4096]
SEVERAL_PASSES = [4116, 8192, 11_025]
AWKWARD = [11, 97, 1021, 2047, 2053]
LONG = [1 << 18, 441_000, 7**7, 1_000_003, 1 << 22]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_any_length(dtype, device):
    session = session_of([op("DFT", "x")], dtype, ["N", "L", 2], device)
    shapes = [(2, length) for length in ONE_PASS + SEVERAL_PASSES + AWKWARD] + [(1700, 6), (1601, 13), (0, 11)]
    for shape in shapes + ([] if is_emulated(device) else [(1, length) for length in LONG] + [(3000, 512)]):
        x = random_array((*shape, 2), dtype)
        assert_accurate(session.run(None, {"x": x})[0], np.fft.fft(as_complex(x)), dtype, shape)


@pytest.mark.parametrize("length", [12, 13, 4200])
def test_real_signals_inverses_and_other_lengths_than_the_inputs(length, device):
    real = op("Slice", "x", i64([0]), i64([1]), i64([-1]))
    cases = [
        (op("DFT", real, i64(length), onesided=1), lambda z: np.fft.rfft(z.real, length)),
        (op("DFT", "x", i64(length), inverse=1), lambda z: np.fft.ifft(z, length)),
        (op("DFT", "x", i64(length), inverse=1, onesided=1), lambda z: np.fft.irfft(z, length)),
    ]
    session = session_of([call for call, _ in cases], "float32", ["N", "L", 2], device)
    for samples in [5, length + 3]:
        x = noise(3, samples, 2)
        results = session.run(None, {"x": x})
        for got, (call, formula) in zip(results, cases, strict=True):
            assert_accurate(got, formula(as_complex(x)), "float32", call)
        assert not results[0][:, [0, -1] if length % 2 == 0 else [0], 1].any()


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_an_axis_that_is_not_innermost(dtype, device):
    session = session_of([op("DFT", "x", None, i64(1))], dtype, ["N", "H", "W", "Parts"], device)
    for shape in [(2, 20, 900, 1), (1, 17, 3, 1)]:
        x = random_array(shape, dtype)
        assert_accurate(session.run(None, {"x": x})[0], np.fft.fft(as_complex(x), axis=1), dtype, shape)


def test_a_nan_stays_in_its_row(device):
    session = session_of([op("DFT", "x")], "float32", ["N", "L", 2], device)
    for length in [6, 11]:
        x = noise(1700, length, 2)
        x[5, 2] = np.nan
        y = session.run(None, {"x": x})[0]
        assert np.isnan(y[5]).all() and np.isfinite(np.delete(y, 5, 0)).all()


@pytest.mark.parametrize(("length", "hop"), [(400, 160), (4096, 1024)])
def test_a_spectrogram_is_one_kernel(length, hop, device):
    window = f32(np.hanning(length))
    model = model_of([op("STFT", "x", i64(hop), window)], {"x": (np.float32, ["N", "T", 1])}, 20)[0]
    kernels = steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]
    assert [kernel["kind"] for kernel in kernels] == ["fourier"]
    x = noise(2, length + 3 * hop + 7, 1)
    frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::hop]
    assert_accurate(open_session(model, device).run(None, {"x": x})[0], np.fft.rfft(frames * window), "float32")


def test_rows_that_only_the_gpu_counts(device):
    chosen = op("Compress", "x", op("Greater", op("ReduceSum", "x", i64([1, 2]), keepdims=0), f32(0)), axis=0)
    session = session_of([op("DFT", chosen)], "float32", ["N", 11, 2], device)
    for x in [noise(40, 11, 2), noise(40, 11, 2) - 9]:
        assert_accurate(session.run(None, {"x": x})[0], np.fft.fft(as_complex(x[x.sum((1, 2)) > 0])), "float32")


def test_an_empty_signal_is_refused(device):
    with raises(errors.InvalidArgument, "the transform's length is 0, but only 1 to 268435456 are supported"):
        session_of([op("DFT", "x")], "float32", ["N", "L", 2], device).run(None, {"x": noise(2, 0, 2)})


def test_an_empty_bin_has_a_phase(device):
    """As in a vocoder whose source is constant between its voiced sounds."""
    window = np.hanning(21)[:20].astype(np.float32)
    spectrum = op("STFT", "x", i64(5), window)
    real, imaginary = (op("Gather", spectrum, i64(part), axis=3) for part in (0, 1))
    x = np.concatenate([np.full((1, 60, 1), -0.022), np.zeros((1, 60, 1)), noise(1, 60, 1)]).astype(np.float32)
    model = model_of([op("Atan", op("Div", imaginary, real))], {"x": x}, 20)[0]
    (constant, silent, noisy) = run(model, {"x": x}, device)[0]
    assert np.isfinite(constant).all()
    assert not silent.any()
    expected = np.fft.rfft(x[2, :20, 0] * window)
    np.testing.assert_allclose(noisy[0], np.arctan(expected.imag / expected.real), atol=1e-4)
