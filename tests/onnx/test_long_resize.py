"""Interpolation along a signal of many samples, where one rounding of a position is a large part of a sample."""

import numpy as np
import pytest

from operator_cases import f32, i64, model_of, noise, op
from support import check

LENGTH = 300_012
TARGETS = {
    "doubled": [f32([1, 1, 1, 2])],
    "quartered": [f32([1, 1, 1, 0.25])],
    "doubled by size": [None, i64([1, 1, 1, 2 * LENGTH])],
}


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("target", TARGETS)
def test_positions_are_exact_for_a_power_of_two(target, mode, device):
    call = op("Resize", "x", None, *TARGETS[target], mode=mode)
    for length in (LENGTH, "samples"):
        model, _ = model_of([call], {"x": (np.float32, [1, 1, 1, length])}, 19)
        check(model, {"x": noise(1, 1, 1, LENGTH)}, device, rtol=1e-5, atol=1e-5)
