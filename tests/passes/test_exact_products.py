"""Products of positions, angles and coordinates, which no precision may round."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, model_of, noise, op
from support import check, model_from_text

POSITIONS = i64([np.arange(4090, 4102), np.arange(70_001, 70_013)])
BOXES = f32(np.random.default_rng(0).uniform(0, 4000, (40, 4)))
POINTS = f32(np.random.default_rng(1).uniform(0, 4000, (2, 9, 3)))
RATES = f32(1e4 ** -(np.arange(32) / 32)).reshape(1, 32, 1)
FEED = {
    "positions": POSITIONS,
    "points": POINTS,
    "boxes": BOXES,
    "scores": noise(2, 12, 40) * 4,
    "bins": noise(2, 16, 4, 30),
    "theta": noise(2, 2, 3),
}
STEPS = op("Cast", "positions", to=1)
CASES = {
    "rotary angles": op("MatMul", RATES, op("Unsqueeze", STEPS, i64([1]))),
    "an outer product by Gemm": op("Gemm", op("Reshape", "boxes", i64([-1, 1])), RATES[0], transB=1),
    "moved points": op("MatMul", "points", np.abs(noise(3, 3))),
    "products of points": op("MatMul", "points", op("Transpose", "points", perm=[0, 2, 1])),
    "a pointwise convolution of points": op("Conv", op("Transpose", "points", perm=[0, 2, 1]), np.abs(noise(64, 3, 1))),
    "a sampling grid": op("Add", op("AffineGrid", "theta", i64([2, 1, 5, 700])), f32(10)),
    "running sums of positions": op("MatMul", STEPS, f32(np.triu(np.ones((12, 12))))),
    "a soft argmax": op("MatMul", op("Softmax", "scores"), "boxes"),
    "a one-hot choice of boxes": op(
        "MatMul", op("OneHot", op("ArgMax", "scores", axis=2), i64(40), f32([0, 1])), "boxes"
    ),
    "the mean of a box's bins": op("Conv", op("Softmax", "bins", axis=1), f32(np.arange(16)).reshape(1, 16, 1, 1)),
}


def test_a_narrow_head_keeps_the_tensor_cores():
    model = model_of([op("Conv", "x", noise(2, 32, 1, 1))], {"x": (np.float32, [1, 32, "H", "W"])}, 21)[0]
    assert "tf32 wgmma" in [
        kernel["detail"] for kernel in steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]
    ]


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_coordinates_are_not_rounded(gpu, precision):
    check(model_of(CASES.values(), FEED, 21)[0], FEED, gpu, precision, rtol=2e-6, atol=1e-6)


def test_the_cosine_of_a_rotary_angle_far_into_a_long_context(device):
    model = model_of([op("Cos", CASES["rotary angles"])], {"positions": (np.int64, ["B", "T"])}, 21)[0]
    check(model, {"positions": POSITIONS}, device, "tf32" if device == "cuda" else "fp32", atol=1e-6)


@pytest.mark.parametrize(
    "operand",
    [
        "a = DequantizeLinear(bytes, scale, zero)",
        "a = Gather(table, ids)",
        "f = Cast<to=1>(ids) c = Unsqueeze(f, last) p = Mul(c, rates) a = Sin(p)",
        "a = Softmax(x)",
    ],
)
def test_other_products_keep_the_tensor_cores(operand):
    model = model_from_text(
        f"g (float[N,64] x, uint8[N,64] bytes, int64[N] ids) => (float[] y) {{ {operand} y = MatMul(a, w) }}",
        initializers={
            "w": noise(64, 64),
            "table": noise(100, 64),
            "rates": noise(64),
            "last": i64([-1]),
            "scale": f32(0.5),
            "zero": np.uint8(128),
        },
    )
    kernels = steppe.explain(model.SerializeToString(), target="sm_89")["kernels"]
    assert [kernel["detail"] for kernel in kernels if kernel["kind"] == "matmul"] == ["tf32 mma.sync"]
