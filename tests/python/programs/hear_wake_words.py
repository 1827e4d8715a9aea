"""Scores a sweeping tone with openWakeWord, which asks for CUDA and then the CPU whatever the machine has."""

import json

import numpy as np
from openwakeword.model import Model

np.random.seed(0)
model = Model()
seconds = np.arange(10 * 1280) / 16000
# Without some hiss, the logarithms of the empty bands would be those of rounding errors.
sound = (8000 * np.sin(2 * np.pi * 900 * seconds**2) + np.random.normal(0, 300, seconds.size)).astype(np.int16)
scores = [[float(score) for score in model.predict(frame).values()] for frame in sound.reshape(-1, 1280)]
print(json.dumps({"scores": scores, "features": model.preprocessor.get_features().tolist()}))
