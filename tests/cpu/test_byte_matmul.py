"""Products of bytes, with each set of instructions that this processor has. The sizes are ragged for every tile."""

import os
import subprocess
import sys

import numpy as np
import pytest

from operator_cases import model_of, op

SCRIPT = """
import numpy as np, steppe
x, weight = np.load("feed.npz").values()
session = steppe.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
for rows in (1, 2, 3, 4, 5, 6, 7, 199):
    got = session.run(None, {"x": x[:, :rows], "weight": weight})
    for sums, other in zip(got, (weight[0], weight, weight), strict=True):
        np.testing.assert_array_equal(sums, x[:, :rows].astype(np.int32) @ other)
"""


@pytest.mark.parametrize("instructions", ["ALL", "AVX2", "SSE41"])
def test_sums_are_exact(instructions, tmp_path):
    """oneDNN reads its limit on instructions once in a process."""
    generator = np.random.default_rng(0)
    x = generator.integers(0, 256, (2, 199, 531), np.uint8)
    weight = generator.integers(-128, 128, (2, 531, 149), np.int8)
    calls = [op("MatMulInteger", "x", other) for other in (weight[0], weight, "weight")]
    model, _ = model_of(calls, {"x": (np.uint8, [2, "rows", 531]), "weight": (np.int8, weight.shape)}, 21)
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "feed.npz", x=x, weight=weight)
    environment = os.environ | {"DNNL_MAX_CPU_ISA": instructions}
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, env=environment, check=True)
