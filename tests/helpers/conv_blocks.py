"""The blocks of convolutional networks, as calls for `model_of`."""

import numpy as np

from operator_cases import op
from support import random_array


def conv(x, channels, outputs, taps=(1, 1), group=1, dtype=np.float32, **attributes):
    """With a bias, and weights that keep the values near 1."""
    shape = (outputs, channels // group, *taps)
    weight = random_array(shape, seed=channels + outputs) / np.sqrt(np.prod(shape[1:]))
    bias = random_array(outputs, seed=channels) / 2
    return op("Conv", x, weight.astype(dtype), bias.astype(dtype), group=group, **attributes)


def depthwise(x, channels, taps=(3, 3), **attributes):
    return conv(x, channels, channels, taps, channels, **({"pads": [tap // 2 for tap in taps] * 2} | attributes))


def silu(x):
    return op("Mul", x, op("Sigmoid", x))


def excited(x, channels, squeezed, dtype=np.float32):
    """Squeeze and excitation."""
    hidden = silu(conv(op("GlobalAveragePool", x), channels, squeezed, dtype=dtype))
    return op("Mul", op("Sigmoid", conv(hidden, squeezed, channels, dtype=dtype)), x)


def inverted_residual(x, channels, wide, taps=(3, 3), dtype=np.float32, **attributes):
    """EfficientNet's block, without its sum."""
    filtered = silu(depthwise(silu(conv(x, channels, wide, dtype=dtype)), wide, taps, dtype=dtype, **attributes))
    return conv(excited(filtered, wide, 8, dtype), wide, channels, dtype=dtype)


def pooled_stem(x, outputs=40):
    """ResNet's."""
    features = op("Relu", conv(x, 3, outputs, (7, 7), strides=[2, 2], pads=[3] * 4))
    return op("MaxPool", features, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
