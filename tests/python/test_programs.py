"""Other people's packages, unchanged, on Steppe and on ONNX Runtime. A package that is not installed is skipped."""

import functools
import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from support import ROOT


@functools.cache
def outcome(script, device, *launcher):
    command = [sys.executable, *launcher, ROOT / "tests" / "python" / "programs" / script, device]
    finished = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=600, check=False)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout), finished.stderr


@pytest.mark.large
@pytest.mark.parametrize(
    ("package", "script", "models", "labels"),
    [
        ("rapidocr", "read_lines.py", 3, {"Grass to the horizon", "Gate 42"}),
        ("magika", "identify_files.py", 1, {"python", "shell", "cpp"}),
        ("silero_vad", "find_speech.py", 1, {"speech", "silence"}),
    ],
    ids=["rapidocr", "magika", "silero_vad"],
)
def test_a_package_gives_the_results_of_onnx_runtime(device, package, script, models, labels):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed; ./dev test installs it")
    got, log = outcome(script, device, "-m", "steppe.as_onnxruntime", "--device", device, "--precision", "fp32")
    expected, _ = outcome(script, "cpu")
    assert log.count(f"runs on {device}") == models
    assert got["labels"] == expected["labels"]
    assert set(got["labels"]) == labels
    np.testing.assert_allclose(got["scores"], expected["scores"], atol=1e-4)
    assert got.get("boxes") == expected.get("boxes")
