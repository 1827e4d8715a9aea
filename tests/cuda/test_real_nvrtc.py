"""The real NVRTC compiles every kind of kernel. The emulator's compiler takes code that it refuses."""

import re

import ml_dtypes
import numpy as np
import onnx
import pytest

from conv_blocks import conv, depthwise, pooled_stem, silu
from operator_cases import model_of, noise, op
from support import ROOT, model_from_text, run_program

KERNELS = ROOT / "src/cuda/kernels"
FLOAT8 = ml_dtypes.float8_e4m3fn
EVERY_KIND = """
g (float[1,16,12,12] image, float[2,72,32] tokens, float[1,40,4] boxes, float[1,1,40] scores, float[L] many,
   float[M,136] memory, float[M,20,4] few_tokens) =>
  (regions, attended, recalled, top, places, kept, found, states, gated, chosen, sums, spectra, blurred,
   wide_states, peaks)
  <int64[1] zero = {0}, int64[1] forty = {40}, int64 first = {0}, float half = {0.5}> {
    features = Conv<pads=[1,1,1,1]>(image, filters)
    normal = InstanceNormalization(features, channels, channels)
    blurred = Conv<group=16, pads=[4,4,4,4]>(image, large_filters)
    corners = Squeeze(boxes, zero)
    images = ConstantOfShape<value=int64[1]{0}>(forty)
    regions = RoiAlign<output_height=2, output_width=2>(normal, corners, images)
    keys = Transpose<perm=[0,2,1]>(tokens)
    products = MatMul(tokens, keys)
    weights = Softmax(products)
    attended = MatMul(weights, tokens)
    columns = Transpose(memory)
    likeness = MatMul(memory, columns)
    shares = Softmax(likeness)
    recalled = MatMul(shares, memory)
    squares = MatMul(keys, tokens)
    gated = Softmax(squares)
    top, places = TopK(many, forty)
    kept = NonMaxSuppression(boxes, scores, forty, half)
    positive = Greater(many, half)
    found = NonZero(positive)
    states = LSTM<hidden_size=16>(tokens, input_weights, state_weights)
    wide_states = GRU<hidden_size=513, linear_before_reset=1>(few_tokens, wide_input_weights, wide_state_weights)
    image_rows = Squeeze(image, zero)
    last, peaks = Scan(channels, image_rows) <num_scan_inputs=1, body = step (float[] h, float[] x) => (n, peak) {
        row = ReduceSum<keepdims=0>(x)
        scaled = Mul(h, row)
        n = Softmax(scaled)
        peak = ReduceMax(n) }>
    sums = CumSum(many, first)
    signal = Unsqueeze(many, zero)
    spectra = STFT(signal, forty, channels)
    peak = ReduceMax<keepdims=0>(many)
    is_high = Greater(peak, half)
    chosen = If(is_high) <then_branch = t () => (float[L] a) { a = Neg(many) },
                          else_branch = e () => (float[L] b) { b = Exp(many) }>
}"""

DECODERS_FILES = ("cache_", "decoding_", "skinny_", "weight_prefetch")
DECODER = """
g (float[1,128] x, float[1,P,128] past, int64[1] start, float[2,P,8] first, float[2,P,8] second, float[2,1,8] more) =>
  (y, present, longer_first, longer_second) <float scale = {0.1}, int64[1] zero = {0}> {
    normal = RMSNormalization(x, gains)
    weight = DequantizeLinear(codes, scale)
    row = MatMul(normal, weight)
    query = Unsqueeze(row, zero)
    present = TensorScatter(past, query, start)
    keys = Transpose<perm=[0,2,1]>(present)
    scores = MatMul(query, keys)
    shares = Softmax(scores)
    y = MatMul(shares, present)
    wave = Sin(more)
    longer_first = Concat<axis=1>(first, wave)
    longer_second = Concat<axis=1>(second, wave)
}"""


def included_by(text):
    names = set(re.findall(r'^#include "(\w+\.cuh)"', text, re.MULTILINE))
    return names.union(*(included_by(next(KERNELS.rglob(name)).read_text()) for name in names))


@pytest.mark.parametrize(
    ("chip", "precision"),
    [(75, "fp16"), (80, "tf32"), (86, "bf16"), (89, "fp32"), (90, "bf16"), (90, "tf32"), (100, "tf32"), (120, "fp16")],
)
def test_every_device_file_is_compiled(chip, precision, tmp_path):
    weights = {"filters": noise(16, 16, 3, 3), "input_weights": noise(1, 64, 32), "state_weights": noise(1, 64, 16)}
    weights |= {"channels": noise(16), "large_filters": noise(16, 1, 9, 9)}
    weights |= {"wide_input_weights": noise(1, 1539, 4), "wide_state_weights": noise(1, 1539, 513)}
    onnx.save(model_from_text(EVERY_KIND, initializers=weights), tmp_path / "model.onnx")
    options = ["--target", f"sm_{chip}", "--precision", precision, "--compile"]
    real_nvrtc = {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path / "cache")}
    result = run_program("explain", tmp_path / "model.onnx", *options, env=real_nvrtc)
    assert result.returncode == 0, result.stderr
    sources = list((tmp_path / "cache").rglob("*.cu"))
    assert all(source.with_suffix(".cubin").exists() or source.with_suffix(".link").exists() for source in sources)
    assert all(cubin.stat().st_size > 1000 for cubin in (tmp_path / "cache").rglob("*.cubin"))
    # A batch that NVRTC rejects leaves only its log, and its kernels are compiled one by one.
    assert all(log.with_suffix(".cubin").exists() for log in (tmp_path / "cache").rglob("*.log"))
    expected = {file.name for file in KERNELS.rglob("*.cuh")}
    if chip != 90:
        expected = {name for name in expected if not name.startswith("sm90")}
    unused = {
        "fp32": ("sm80_attention", "sm90_attention"),
        "tf32": "fma_attention",
    }.get(precision, ("fma_attention", "sm90_attention_transpose"))
    expected = {name for name in expected if not name.startswith(unused) and not name.startswith(DECODERS_FILES)}
    expected = {name for name in expected if not name.startswith(("depthwise", "pooled_stem"))}
    assert expected - included_by("\n".join(source.read_text() for source in sources)) == set()


@pytest.mark.parametrize(("chip", "precision"), [(75, "fp16"), (90, "tf32"), (120, "bf16")])
def test_a_decoders_device_files_are_compiled(chip, precision, tmp_path):
    weights = {"gains": noise(128), "codes": (20 * noise(128, 128)).astype("int8")}
    onnx.save(model_from_text(DECODER, 24, weights), tmp_path / "model.onnx")
    options = ["--target", f"sm_{chip}", "--precision", precision, "--compile"]
    real_nvrtc = {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path / "cache")}
    result = run_program("explain", tmp_path / "model.onnx", *options, env=real_nvrtc)
    assert result.returncode == 0, result.stderr
    compiled = included_by("\n".join(source.read_text() for source in (tmp_path / "cache").rglob("*.cu")))
    assert {file.name for file in KERNELS.rglob("*.cuh") if file.name.startswith(DECODERS_FILES)} <= compiled


@pytest.mark.parametrize("chip", [86, 90])
def test_a_volume_with_computed_weights_and_a_long_epilogue_is_compiled(chip, tmp_path):
    model = model_from_text("""g (float[1,64,32,32,32] x, float[64,64,3,3,3] w) => (y) <float scale = {0.1}> {
        sums = Conv<pads=[1,1,1,1,1,1]>(x, w)
        steps = QuantizeLinear(sums, scale)
        rounded = DequantizeLinear(steps, scale)
        angles = Atan(rounded)
        y = Sinh(angles)
    }""")
    onnx.save(model, tmp_path / "model.onnx")
    real_nvrtc = {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path / "cache")}
    result = run_program("explain", tmp_path / "model.onnx", "--target", f"sm_{chip}", "--compile", env=real_nvrtc)
    assert result.returncode == 0, result.stderr
    sources = "".join(source.read_text() for source in (tmp_path / "cache").rglob("*.cu"))
    assert "is_long" in sources
    assert ("Sm90Operands<true, true, void>" in sources) == (chip == 90)


@pytest.mark.parametrize(("chip", "precision"), [(75, "fp16"), (90, "tf32"), (120, "bf16")])
def test_each_form_of_the_depthwise_kernel_is_compiled(chip, precision, tmp_path):
    stem = depthwise(conv("x", 3, 40, (3, 3), strides=[2, 2]), 40)
    expanded = silu(depthwise(silu(conv(stem, 40, 72)), 72))
    pooled = op("GlobalAveragePool", depthwise(expanded, 72, (5, 5)))
    onnx.save(model_of([pooled], {"x": ("float32", ["N", 3, "H", "W"])}, 20)[0], tmp_path / "model.onnx")
    options = ["--target", f"sm_{chip}", "--precision", precision, "--compile"]
    settings = {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path / "cache"), "STEPPE_TILE": "0"}
    result = run_program("explain", tmp_path / "model.onnx", *options, env=settings)
    assert result.returncode == 0, result.stderr
    sources = "\n".join(source.read_text() for source in (tmp_path / "cache").rglob("*.cu"))
    assert (sources.count("ConvolvedInner"), sources.count("CopiedInner")) == (2, 1)
    assert {file.name for file in KERNELS.rglob("depthwise*.cuh")} <= included_by(sources)


@pytest.mark.parametrize(("chip", "precision"), [(75, "fp16"), (86, "tf32"), (89, "fp16"), (90, "tf32"), (120, "tf32")])
def test_a_pooled_stem_is_compiled_and_spills_nothing(chip, precision, tmp_path):
    onnx.save(model_of([pooled_stem("x", 64)], {"x": ("float32", ["N", 3, "H", "W"])}, 20)[0], tmp_path / "model.onnx")
    options = ["--target", f"sm_{chip}", "--precision", precision, "--compile"]
    settings = {"STEPPE_NVRTC": "", "STEPPE_CACHE_DIR": str(tmp_path), "STEPPE_NVRTC_FLAGS": "--ptxas-options=-v"}
    result = run_program("explain", tmp_path / "model.onnx", *options, env=settings)
    assert result.returncode == 0, result.stderr
    assert "pooled in registers" in result.stdout
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))
    assert set(re.findall(r"(\d+) bytes spill stores", logs)) == {"0"}


@pytest.mark.parametrize(
    ("chip", "zero_point"), [(75, np.uint8), (86, np.int8), (89, FLOAT8), (90, np.uint8), (90, FLOAT8), (120, FLOAT8)]
)
def test_8_bit_kernels_are_compiled_and_spill_nothing(chip, zero_point, tmp_path):
    model = model_from_text(
        """g (float[64,28,28,128] x) => (y) <float scale = {0.1}> {
        planes = Transpose<perm=[0,3,1,2]>(x)
        codes = QuantizeLinear(planes, scale, zero)
        rounded = DequantizeLinear(codes, scale, zero)
        weight = DequantizeLinear<axis=0>(filters, scales)
        sums = Conv<pads=[1,1,1,1]>(rounded, weight, scales)
        totals = Add(sums, rounded)
        steps = QuantizeLinear(totals, scale, zero)
        results = DequantizeLinear(steps, scale, zero)
        y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(results)
    }""",
        21,
        {
            "zero": np.zeros((), zero_point),
            "filters": (20 * noise(128, 128, 3, 3)).astype(FLOAT8 if zero_point is FLOAT8 else np.int8),
            "scales": abs(noise(128)),
        },
    )
    onnx.save(model, tmp_path / "model.onnx")
    verbose = {"STEPPE_NVRTC": "", "STEPPE_NVRTC_FLAGS": "--ptxas-options=-v", "STEPPE_CACHE_DIR": str(tmp_path)}
    result = run_program("explain", tmp_path / "model.onnx", "--target", f"sm_{chip}", "--compile", env=verbose)
    assert result.returncode == 0, result.stderr
    assert any(re.search(r"Config<OperandType::k\w+8,", source.read_text()) for source in tmp_path.rglob("*.cu"))
    logs = "".join(log.read_text() for log in tmp_path.rglob("*.log"))
    assert set(re.findall(r"(\d+) bytes spill stores", logs)) == {"0"}
