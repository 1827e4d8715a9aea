"""The random operators: their distributions, and which draws are the same."""

import math

import numpy as np
import pytest

import steppe
import support
from steppe import errors

BLANK = {"x": np.zeros((100, 200), np.float32)}
NORMAL = np.vectorize(lambda x: (1 + math.erf(x / math.sqrt(2))) / 2)


def model_of(nodes, outputs="float[N,M] y"):
    return support.model_from_text(f"g (float[N,M] x) => ({outputs}) {{ {nodes} }}")


@pytest.mark.parametrize(
    ("node", "dtype", "cumulative"),
    [
        ("RandomUniformLike(x)", "float", lambda x: x),
        ("RandomUniform<shape=[100,200], low=-3.0, high=5.0, dtype=11>()", "double", lambda x: (x + 3) / 8),
        ("RandomNormalLike<mean=2.0, scale=0.5>(x)", "float", lambda x: NORMAL((x - 2) * 2)),
        ("RandomNormal<shape=[100,200], dtype=10>()", "float16", NORMAL),
    ],
)
def test_draws_follow_their_distribution_independently(node, dtype, cumulative, device):
    steppe.set_seed(1)
    session = support.open_session(model_of(f"y = {node} z = {node}", f"{dtype}[N,M] y, {dtype}[N,M] z"), device)
    # The later runs replay a recorded graph.
    draws = np.array([y for _ in range(5) for y in session.run(None, BLANK)], np.float64)
    assert draws.shape == (10, 100, 200)
    shares = cumulative(np.sort(draws[0], axis=None))
    assert abs(shares - np.linspace(0, 1, shares.size)).max() < 0.015
    series = [*draws, np.roll(draws[0], 1, 0), np.roll(draws[0], 1, 1)]
    assert abs(np.corrcoef([each.ravel() for each in series]) - np.eye(12)).max() < 0.035


def test_bernoulli_and_multinomial_keep_their_odds(device):
    steppe.set_seed(1)
    odds = np.array([[0, 0.1, 0.6, 0.3], [1, 0, 0, 0]], np.float32)
    nodes = """
        logits = Log(x)  classes = Multinomial<sample_size=10000>(logits)
        shape = Constant<value_ints=[10000,1,1]>()  chances = Expand(x, shape)  coins = Bernoulli<dtype=9>(chances)"""
    classes, coins = support.run(model_of(nodes, "int32[N,S] classes, bool[S,N,M] coins"), {"x": odds}, device)
    for shares in (np.array([np.bincount(row, minlength=4) for row in classes]) / 10000, coins.mean(0)):
        np.testing.assert_allclose(shares, odds, atol=0.02)
        assert not shares[odds == 0].any()


@pytest.mark.parametrize("trips", [3, 20])
def test_each_iteration_draws_anew(trips, device):
    nodes = f"""
        trips = Constant<value_int={trips}>()
        y = Loop(trips, "") <body = body (int64 i, bool on) => (bool still, float[4] drawn) {{
            still = Identity(on)  drawn = RandomUniform<shape=[4], seed=1.0>() }}>"""
    (y,) = support.run(model_of(nodes), BLANK, device)
    assert np.unique(y).size == 4 * trips


def test_a_branch_may_hang_on_a_draw(device):
    nodes = """
        u = RandomUniform<shape=[1], seed=1.0>()  half = Constant<value_float=0.5>()  heads = Less(u, half)
        y = If(heads) <then_branch = a () => (float[1] up) { up = Identity(u) },
                       else_branch = b () => (float[1] down) { down = Neg(u) }>"""
    model = model_of(nodes, "float[1] y")
    session = support.open_session(model, device)
    draws = np.concatenate([session.run(None, BLANK)[0] for _ in range(20)])
    assert set(draws < 0) == {False, True} and all((draws < 0) == (abs(draws) >= 0.5))
    assert steppe.explain(model.SerializeToString(), target="sm_90")["guards"] == []


@pytest.mark.parametrize(
    ("attribute", "seeds", "same"), [("", (7, 7), True), ("", (7, 8), False), ("<seed=3.0>", (7, 8), True)]
)
def test_a_seed_repeats_the_series_on_any_device(attribute, seeds, same, device):
    series = []
    for seed, where in zip(seeds, ("cpu", device), strict=True):
        steppe.set_seed(seed)
        session = support.open_session(model_of(f"y = RandomUniformLike{attribute}(x)"), where)
        series.append([session.run(None, BLANK) for _ in range(2)])
    assert np.array_equal(*series) == same


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("RandomNormalLike<dtype=7>(x)", "must be a floating-point type"),
        ("RandomUniform<shape=[2,-1]>()", "negative"),
        ("Multinomial<sample_size=0>(x)", "sample_size is 0"),
    ],
)
def test_impossible_draws_are_refused(node, message):
    with support.raises(errors.SteppeError, message):
        support.open_session(model_of(f"y = {node}"))
