"""Optimum, sentence-transformers and openWakeWord, unchanged, on Steppe and on ONNX Runtime.

`./dev torch` installs them and runs these. The exported models are kept in build/test-exports.
"""

import functools
import importlib.util
import json
import os
import subprocess
import sys

import numpy as np
import pytest

from conftest import BUILD, EMULATED_CHIPS
from support import ROOT

pytestmark = pytest.mark.skipif(
    importlib.util.find_spec("optimum") is None, reason="Optimum is not installed; ./dev torch runs these tests"
)

MODELS = {
    "features": "sentence-transformers/all-MiniLM-L6-v2",
    "causal": "openai-community/gpt2",
    "seq2seq": "google-t5/t5-small",
    "speech": "openai/whisper-tiny",
}
STAND_IN = ["-m", "steppe.as_onnxruntime"]
GENERATORS = ["causal", "seq2seq", "speech"]


def run(script, *arguments, launcher=(), env=None):
    command = [sys.executable, *launcher, ROOT / "tests" / "python" / "programs" / script, *arguments]
    environment = os.environ | (env or {})
    finished = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=900, check=False)
    assert finished.returncode == 0, finished.stderr
    return finished


def exported(kind, size):
    folder = BUILD / "test-exports" / f"{kind}-{size}"
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        run("export_with_optimum.py", kind, MODELS[kind], size, partial)
        partial.rename(folder)
    return folder


@functools.cache
def on_onnx_runtime(script, *arguments):
    return json.loads(run(script, *arguments).stdout)


def on_steppe(script, *arguments, device):
    launcher = [*STAND_IN, "--device", device, "--precision", "fp32"]
    finished = run(script, *arguments, launcher=launcher)
    assert f"runs on {device}" in finished.stderr
    return json.loads(finished.stdout)


def tensor_devices(device):
    """Where the program keeps its tensors. PyTorch cannot use an emulated GPU."""
    return ["cpu", "cuda"] if device == "cuda" and not EMULATED_CHIPS else ["cpu"]


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *(pytest.param(kind, "trained", marks=pytest.mark.large) for kind in GENERATORS),
        *((kind, "tiny") for kind in GENERATORS),
        ("seq2seq", "merged"),
        ("speech", "merged"),
    ],
)
def test_optimum_generates_the_tokens_of_onnx_runtime(kind, size, device):
    folder = exported(kind, size)
    unbound, bound = expected = on_onnx_runtime("run_with_optimum.py", kind, folder, "cpu")
    assert unbound == bound
    assert len(set(unbound[0][-6:])) > 1
    for place in tensor_devices(device):
        assert on_steppe("run_with_optimum.py", kind, folder, place, device=device) == expected


@pytest.mark.parametrize("size", ["tiny", pytest.param("trained", marks=pytest.mark.large)])
@pytest.mark.parametrize(
    "program", [("run_with_optimum.py", "features"), ("embed_sentences.py",)], ids=["optimum", "sentence_transformers"]
)
def test_embeddings_are_those_of_onnx_runtime(program, size, device):
    folder = exported("features", size)
    expected = on_onnx_runtime(*program, folder, "cpu")
    for place in tensor_devices(device):
        np.testing.assert_allclose(on_steppe(*program, folder, place, device=device), expected, atol=1e-4)


def test_optimum_exports_under_the_stand_in(tmp_path):
    run("export_with_optimum.py", "seq2seq", MODELS["seq2seq"], "tiny", tmp_path, launcher=STAND_IN)
    expected = on_onnx_runtime("run_with_optimum.py", "seq2seq", exported("seq2seq", "tiny"), "cpu")
    assert on_steppe("run_with_optimum.py", "seq2seq", tmp_path, "cpu", device="cpu") == expected


def assert_hears_the_same(heard):
    for key, expected in on_onnx_runtime("hear_wake_words.py").items():
        np.testing.assert_allclose(heard[key], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.large
def test_openwakeword_gives_the_scores_of_onnx_runtime(device):
    assert_hears_the_same(on_steppe("hear_wake_words.py", device=device))


def test_openwakeword_runs_with_no_gpu(tmp_path):
    no_driver = {"STEPPE_CUDA_DRIVER": str(tmp_path / "absent.so")}
    finished = run("hear_wake_words.py", launcher=STAND_IN, env=no_driver)
    assert "Steppe runs this model on the CPU: no GPU is usable" in finished.stderr
    assert_hears_the_same(json.loads(finished.stdout))
