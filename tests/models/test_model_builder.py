"""SmolLM2 as the model builder of onnxruntime-genai writes it.

The builder needs PyTorch, so these run only where the dependency group `builder` is installed.
"""

import importlib.util
import subprocess
import sys

import numpy as np
import pytest
from huggingface_hub import snapshot_download

import support
from bench import agree, zoo
from conftest import BUILD

pytestmark = [
    pytest.mark.large,
    pytest.mark.skipif(importlib.util.find_spec("onnxruntime_genai") is None, reason="it needs onnxruntime-genai"),
]

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def built_smollm2(precision):
    folder = BUILD / "test-exports" / f"smollm2-{precision}"
    if not folder.exists():
        try:
            source = snapshot_download(SMOLLM2, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        except OSError as error:
            pytest.skip(f"the model cannot be downloaded: {error}")
        partial = folder.with_suffix(".partial")
        # accuracy_level=4, the default for a CPU, would let ONNX Runtime round the activations to 8 bits.
        options = ["-p", precision, "-e", "cuda" if precision == "fp16" else "cpu", "-c", partial / "cache"]
        options += ["--extra_options", "hf_token=false", "int4_accuracy_level=0"]
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-i", source, "-o", partial, *options]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert finished.returncode == 0, finished.stderr
        partial.rename(folder)
    return folder / "model.onnx"


@pytest.mark.parametrize(("precision", "allowed"), [("int4", 1e-4), ("fp16", 1e-2), ("fp32", 1e-4)])
def test_smollm2_generates_onnxruntimes_tokens(device, precision, allowed):
    path = built_smollm2(precision)
    engines = [support.open_session(path, device), zoo.reference_session(path)]
    names = [value.name.replace("present", "past_key_values") for value in engines[0].get_outputs()[1:]]
    empty = np.zeros((1, 3, 0, 64), np.float16 if precision == "fp16" else np.float32)
    caches = [dict.fromkeys(names, empty)] * 2
    tokens = np.array([[504, 3575, 282, 4649, 314]])  # The capital of France is
    for length in range(5, 9):
        feed = {"input_ids": tokens, "attention_mask": np.ones((1, length), np.int64)}
        got, expected = (engine.run(None, feed | cache) for engine, cache in zip(engines, caches, strict=True))
        assert agree.relative_error(got, expected) <= allowed
        tokens = expected[0][:, -1:].argmax(-1)
        assert got[0][:, -1:].argmax(-1) == tokens
        caches = [dict(zip(names, outputs[1:], strict=True)) for outputs in (got, expected)]
