"""A pointwise head that each level of a pyramid shares becomes one convolution."""

import pytest

import steppe
from operator_cases import i64, noise
from support import check, model_from_text


def pyramid(classes, other_weight="wb", extra_output=""):
    levels = "\n".join(
        f"""c{i} = Conv<pads=[1,1,1,1]>(x{i}, w)  h{i} = Relu(c{i})
        s{i} = Conv(h{i}, ws, bs)  st{i} = Transpose<perm=[0,2,3,1]>(s{i})  sr{i} = Reshape(st{i}, flat)
        b{i} = Conv(h{i}, {other_weight if i else "wb"})  bt{i} = Transpose<perm=[0,2,3,1]>(b{i})
        br{i} = Reshape(bt{i}, fours)"""
        for i in range(3)
    )
    weights = {"w": noise(16, 8, 3, 3) / 8, "ws": noise(classes, 16, 1, 1), "bs": noise(classes)}
    weights |= {"wb": noise(12, 16, 1, 1), "wc": noise(12, 16, 1, 1, seed=1), "flat": i64([0, -1])}
    return model_from_text(
        f"""g (float[N,8,H,W] x0, float[N,8,3,4] x1, float[N,8,1,2] x2) => (scores, boxes{extra_output}) {{
        {levels}
        scores = Concat<axis=1>(sr0, sr1, sr2)  boxes = Concat<axis=1>(br0, br1, br2) }}""",
        initializers=weights | {"fours": i64([0, -1, 4])},
    )


def count_products(model):
    kernels = steppe.explain(model.SerializeToString(), target="sm_90")["kernels"]
    return sum(kernel["kind"] in ("conv", "matmul") for kernel in kernels)


@pytest.mark.parametrize(("classes", "heads"), [(3, 1), (30, 2)])
def test_levels_share_a_convolution(classes, heads, device):
    model = pyramid(classes)
    assert count_products(model) == 3 + heads
    feeds = [{"x0": noise(n, 8, 5, 7), "x1": noise(n, 8, 3, 4), "x2": noise(n, 8, 1, 2)} for n in (2, 1)]
    check(model, feeds, device, atol=1e-4)


def test_levels_with_weights_of_their_own_stay_apart():
    assert count_products(pyramid(12, other_weight="wc")) == 9


def test_a_result_that_is_needed_by_itself_stays():
    assert count_products(pyramid(12, extra_output=", s1")) == 9
