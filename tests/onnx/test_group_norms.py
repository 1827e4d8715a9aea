"""Group and instance norms whose channels lie last, as they do after a convolution."""

import numpy as np
import pytest

import steppe
from operator_cases import i64, is_emulated, model_of, noise, op
from support import assert_close, open_session

PLANES = op("Transpose", "x", perm=[0, 3, 1, 2])


def as_exported(x, groups, scale, bias):
    rows = op("InstanceNormalization", op("Reshape", x, i64([0, groups, -1])), scale, bias)
    return op("Reshape", rows, op("Shape", x))


def expected_of(x, groups, scale, bias):
    rows = x.astype(np.float64).transpose(0, 3, 1, 2).reshape(len(x), groups, -1)
    normal = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)
    return (normal * scale[:, None] + bias[:, None]).reshape(len(x), -1, *x.shape[1:3]).astype(np.float32)


@pytest.mark.parametrize(("channels", "groups"), [(3, 3), (32, 32), (20, 1), (320, 32), (1283, 1283)])
@pytest.mark.parametrize("opset", [17, 18])
def test_the_statistics_survive_a_large_mean_and_an_odd_corner(device, channels, groups, opset):
    scale, bias = noise(groups), noise(groups, seed=1)
    call = op("GroupNormalization", PLANES, scale, bias, num_groups=groups)
    call = call if opset == 18 else as_exported(PLANES, groups, scale, bias)
    model, _ = model_of([call], {"x": (np.float32, ["N", "H", "W", channels])}, opset)
    session = open_session(model, device)
    is_large = channels <= 32 and not is_emulated(device)
    for shape in [(2, 2, 3), (3, 19, 23), *[(1, 700, 500)] * is_large]:
        x = noise(*shape, channels) + noise(channels, seed=2) + 100
        x[:, 0, 0] = 130
        assert_close(session.run(None, {"x": x}), [expected_of(x, groups, scale, bias)], rtol=1e-3, atol=1e-3)


def test_a_norm_between_convolutions_keeps_halves_with_the_channels_last():
    def conv(x, seed):
        return op("Conv", x, noise(64, 64, 1, 1, seed=seed).astype(np.float16))

    normal = as_exported(conv(PLANES, 0), 8, np.ones(8, np.float16), np.zeros(8, np.float16))
    model, _ = model_of([conv(op("Relu", normal), 1)], {"x": (np.float16, ["N", "H", "W", 64])}, 17)
    plan = steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]
    assert [kernel["kind"] for kernel in plan] == ["conv", "moments", "element", "conv"]
    assert plan[0]["output"] == plan[2]["output"] == "float16[N,H,W,64]"
