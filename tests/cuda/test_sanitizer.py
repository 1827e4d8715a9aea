"""NVIDIA's compute-sanitizer gets through the kernels that share memory in the most ways, and finds nothing."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import onnx
import pytest

from conv_blocks import conv, excited, inverted_residual, pooled_stem
from operator_cases import i64, model_of, noise, op
from support import PROGRAM

HALVES = op("Cast", "x", to=onnx.TensorProto.FLOAT16)
SCORES = op("MatMul", HALVES, op("Transpose", HALVES, perm=[0, 1, 3, 2]))
CAUSAL = np.triu(np.full((300, 300), -np.inf, np.float16), 1)
PLANES = op("Transpose", "x", perm=[0, 3, 1, 2])
PACKED = op("DequantizeLinear", (20 * noise(896, 2048)).astype(np.int8), np.array(0.01, np.float32))
BYTES = op("QuantizeLinear", "x", np.array(0.02, np.float32), np.array(0, np.uint8))
FLOAT8 = op("Cast", op("Cast", "x", to=onnx.TensorProto.FLOAT8E4M3FN), to=onnx.TensorProto.FLOAT)


def codes(*shape):
    return (20 * noise(*shape)).astype(np.int8)


def requantised(sums):
    floats = op("Cast", sums, to=onnx.TensorProto.FLOAT)
    return op("QuantizeLinear", floats, np.array(99, np.float32), np.array(0, np.uint8))


CASES = {
    "integers split along K": (op("MatMulInteger", BYTES, codes(8192, 40)), [19, 8192]),
    "a Gram matrix split many ways along K": (op("MatMul", "x", op("Transpose", "x")), [40, 70_001]),
    "a Gram matrix of columns": (op("MatMul", op("Transpose", "x", perm=[0, 2, 1]), "x"), [3, 1001, 328]),
    "a Gram matrix of columns of halves": (
        op("MatMul", op("Transpose", HALVES, perm=[0, 2, 1]), HALVES),
        [3, 1001, 328],
    ),
    "a stack of products with odd rows": (op("MatMul", "x", op("Transpose", "x", perm=[0, 2, 1])), [9, 517, 64]),
    "large tiles that give codes": (requantised(op("MatMulInteger", BYTES, codes(768, 760))), [8500, 768]),
    "a quantised stem": (
        requantised(op("ConvInteger", BYTES, codes(64, 3, 7, 7), strides=[2, 2], pads=[3] * 4)),
        [2, 3, 61, 70],
    ),
    "float8 sums that are promoted": (
        op("MatMul", FLOAT8, op("Cast", noise(4608, 256).astype(ml_dtypes.float8_e4m3fn), to=onnx.TensorProto.FLOAT)),
        [1000, 4608],
    ),
    "a cluster that refills its stages": (op("MatMul", "x", noise(8192, 32)), [19, 8192]),
    "a few rows that refill their stages": (op("MatMul", "x", noise(8192, 32)), [3, 8192]),
    "a norm in a skinny product": (op("MatMul", op("LayerNormalization", "x", noise(896)), noise(896, 128)), [2, 896]),
    "many rows with a packed weight": (op("MatMul", "x", PACKED), [1000, 896]),
    "one query over a cluster": (
        op("MatMul", op("Softmax", op("MatMul", "x", noise(2, 64, 1100))), noise(2, 1100, 64)),
        [2, 1, 64],
    ),
    "tiles that share their weights": (
        op("Relu", op("MatMul", HALVES, noise(768, 768).astype(np.float16))),
        [8500, 768],
    ),
    "a sort that merges runs": (op("TopK", "x", i64([100]), outputs=2), [17, 9000]),
    "a sort that sieves and ranks": (op("TopK", "x", i64([100]), outputs=2), [3, 9000]),
    "masked attention": (op("MatMul", op("Softmax", op("Add", SCORES, CAUSAL)), HALVES), [2, 9, 300, 64]),
    "attention with a mask of keys": (
        op("MatMul", op("Softmax", op("Add", SCORES, CAUSAL[200])), HALVES),
        [2, 9, 300, 64],
    ),
    "attention with split keys and a large head": (
        op("MatMul", op("Softmax", op("MatMul", "x", op("Transpose", "x", perm=[0, 1, 3, 2]))), "x"),
        [1, 1, 1100, 160],
    ),
    "moments": (op("GroupNormalization", PLANES, noise(40), noise(40), num_groups=4), [2, 40, 30, 40]),
    "moments in one launch": (op("GroupNormalization", PLANES, noise(40), noise(40), num_groups=4), [2, 9, 30, 40]),
    "a large tile split along K": (op("MatMul", HALVES, noise(5120, 1280).astype(np.float16)), [512, 5120]),
    "strips of a large window": (op("Conv", PLANES, noise(24, 1, 9, 9), group=24, pads=[4] * 4), [2, 70, 75, 24]),
    "a stem and its pool": (pooled_stem("x"), [2, 3, 61, 75]),
    "tiles between two convolutions, with sums": (inverted_residual(PLANES, 16, 72, strides=[2, 2]), [9, 45, 51, 16]),
    "a prologue": (conv(excited(conv(PLANES, 16, 200), 200, 8), 200, 136), [9, 45, 51, 16]),
    "a dynamic range in an epilogue": (
        op("com.microsoft.DynamicQuantizeMatMul", op("MatMul", "x", noise(64, 200)), codes(200, 40), noise(40)),
        [300, 64],
    ),
    "a softmax down odd columns": (op("Softmax", "x", axis=1), [2, 300, 45]),
    "a volume with a halo": (op("Conv", "x", noise(32, 16, 3, 3, 3), pads=[1] * 6), [2, 16, 5, 20, 24]),
    "a strided volume": (op("Conv", "x", noise(32, 16, 3, 3, 3), pads=[1] * 6, strides=[2] * 3), [2, 16, 5, 9, 11]),
    "weights that the run packs": (op("MatMul", "x", op("Transpose", "x")), [2048, 256]),
    "a wide LSTM": (op("LSTM", "x", noise(1, 2400, 8), noise(1, 2400, 600) / 25, hidden_size=600), [10, 40, 8]),
    "a scan in chunks": (op("CumSum", "x", i64(1)), [2, 7000, 9]),
    "an FFT of several passes with a chirp": (op("DFT", "x"), [3, 2053, 2]),
    "a radix selection across rows": (op("TopK", "x", i64([40]), outputs=2, axis=0), [1100, 2000]),
    "a radix selection by several warps": (op("TopK", "x", i64([300]), outputs=2), [250, 9000]),
}


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on the PATH")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("name", CASES)
def test_the_tool_ends_and_finds_nothing(gpu, name, tool, tmp_path):
    call, shape = CASES[name]
    onnx.save(model_of([call], {"x": (np.float32, shape)}, 21)[0], tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", noise(*shape))
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", PROGRAM, "run", "model.onnx"]
    # `timeout` ends the tool's children too.
    result = subprocess.run(
        ["timeout", "--kill-after=2", "60", *command, "--input", "x=x.npy", "--device", gpu],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
    )
    if "Device not supported" in result.stdout:
        pytest.skip("compute-sanitizer cannot attach to this GPU")
    assert result.returncode == 0 and "0 errors" in result.stdout, result.stdout + result.stderr
