"""Prints, as JSON, where silero-vad's streaming model hears speech in a synthetic vowel between two silences."""

import json
import sys
import types

import numpy as np


class Tensor(np.ndarray):
    """All that silero-vad needs of PyTorch to run an ONNX model, so that the test does not take a gigabyte."""

    def dim(self):
        return self.ndim

    def float(self):
        return self.astype(np.float32)

    def numpy(self):
        return np.asarray(self)

    def unsqueeze(self, axis):
        return np.expand_dims(self, axis)


sys.modules["torch"] = types.SimpleNamespace(
    Tensor=Tensor,
    cat=lambda parts, dim: np.concatenate(parts, dim).view(Tensor),
    device=str,
    from_numpy=lambda array: array.view(Tensor),
    no_grad=lambda: lambda function: function,
    set_num_threads=lambda count: None,
    zeros=lambda *shape: np.zeros(np.hstack(shape), np.float32).view(Tensor),
)

import silero_vad  # noqa: E402


def vowel(rate):
    time = np.arange(rate) / rate
    pitch = 140 - 40 * time
    phase = 2 * np.pi * np.cumsum(pitch) / rate
    sound = np.zeros(rate)
    for harmonic in range(1, 26):
        formants = (300 + 700 * time, 2200 - 1500 * time, 2600)
        sound += sum(1 / (1 + ((harmonic * pitch - peak) / 80) ** 2) for peak in formants) * np.sin(harmonic * phase)
    return (0.1 * sound * np.clip(10 * (0.3 - abs(time - 0.5)), 0, 1)).astype(np.float32).view(Tensor)


model = silero_vad.load_silero_vad(onnx=True)
scores = []
for rate, step in ((16000, 512), (8000, 256)):
    sound = vowel(rate)
    scores += [model(sound[start : start + step], rate).item() for start in range(0, rate - step, step)]
print(json.dumps({"labels": ["speech" if score > 0.5 else "silence" for score in scores], "scores": scores}))
