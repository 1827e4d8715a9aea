"""Each pass: that it fires, by the plan that it leaves, and that the answer is still ONNX Runtime's."""

import numpy as np
import pytest

import steppe
from operator_cases import Table, f32, i64, model_of, noise, op
from support import model_from_text, open_session


def kernels(table, target="sm_90"):
    model, _ = model_of(table.calls, table.declared({}), table.opset)
    return steppe.explain(model.SerializeToString(), target=target)["kernels"]


def kinds(table):
    return [kernel["kind"] for kernel in kernels(table)]


def heads(seed, perm):
    projected = op("Add", op("MatMul", "x", noise(32, 32, seed=seed) / 6), noise(32, seed=seed))
    return op("Transpose", op("Reshape", projected, i64([0, 0, 2, 16])), perm=perm)


def shift(seed):
    return op("Add", op("MatMul", "x", noise(32, 24, seed=seed) / 6), noise(24, seed=seed))


def spelled_out_softmax(x):
    powers = op("Exp", op("Sub", x, op("ReduceMax", x, i64([-1]))))
    return op("Div", powers, op("ReduceSum", powers, i64([-1])))


def spelled_out_layer_norm(x):
    centred = op("Sub", x, op("ReduceMean", x, i64([-1])))
    variance = op("ReduceMean", op("Pow", centred, f32(2)), i64([-1]))
    return op("Mul", op("Div", centred, op("Sqrt", op("Add", variance, f32(1e-5)))), noise(24))


PADDED_CONV = op(
    "Conv", op("Pad", op("Transpose", "x", perm=[0, 3, 1, 2]), i64([0, 0, 1, 2, 0, 0, 0, 1])), noise(8, 16, 3, 3)
)
NORMALISED = op("BatchNormalization", PADDED_CONV, noise(8), noise(8, seed=1), noise(8, seed=2), np.abs(noise(8)) + 1)
SCORES = op("Div", op("MatMul", heads(0, [0, 2, 1, 3]), heads(1, [0, 2, 3, 1])), f32(4))
SEQUENCES = [{"N": 2, "L": 9}, {"N": 1, "L": 1}]

# A table, and the kinds of the kernels that it becomes.
CASES = {
    "padding, scales and transposes join a convolution": (
        Table({"x": "N H W 16"}, [op("Relu", NORMALISED)], [{"N": 2, "H": 5, "W": 6}], atol=1e-4),
        ["conv"],
    ),
    "projections merge and attention fuses": (
        Table({"x": "N L 32"}, [op("MatMul", spelled_out_softmax(SCORES), heads(2, [0, 2, 1, 3]))], SEQUENCES),
        ["matmul", "attention"],
    ),
    "shifts that are broadcast share a product": (
        Table({"x": "N 1 32", "y": "N L 24"}, [op("Add", op("Mul", "y", shift(0)), shift(1))], SEQUENCES, atol=1e-4),
        ["matmul", "element"],
    ),
    "a table of sines is computed once": (
        Table({"x": "N L 24", "y": "L 1"}, [op("Mul", "x", op("Sin", op("Mul", "y", noise(24))))], SEQUENCES),
        ["element", "element"],
    ),
    "a layer norm is one kernel": (Table({"x": "N L 24"}, [spelled_out_layer_norm("x")], SEQUENCES), ["row"]),
    "a long sum has two stages": (
        Table({"x": "N L"}, [op("ReduceMean", "x")], [{"N": 3, "L": 5000}, {"N": 1, "L": 1}]),
        ["row", "row"],
    ),
    "producers write into a concat": (
        Table(
            {"x": "N L 16"},
            [op("Concat", op("MatMul", "x", noise(16, 8)), op("Relu", op("MatMul", "x", noise(16, 24))), axis=2)],
            SEQUENCES,
        ),
        ["matmul", "matmul"],
    ),
    "constants fold at load": (
        Table({"x": "N 100"}, [op("Add", "x", op("Softmax", op("MatMul", noise(1, 70), noise(70, 100))))], [{"N": 2}]),
        ["element"],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_plan(name):
    table, expected = CASES[name]
    assert kinds(table) == expected


@pytest.mark.parametrize("name", CASES)
def test_the_answer(name, device):
    CASES[name][0].check(device)


def test_a_pass_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("STEPPE_SKIP_PASSES", "fuse_attention")
    assert "attention" not in kinds(CASES["projections merge and attention fuses"][0])


def plan_of_text(text):
    return steppe.explain(model_from_text(text).SerializeToString(), target="sm_90")["kernels"]


@pytest.mark.parametrize("keys", ["y = Concat<axis=2>(past, x)", "y = Flatten<axis=1>(x)"])
def test_a_softmax_over_keys_is_one_kernel(keys):
    """Whether they are a cache and new tokens, or as many pixels as there are queries."""
    scores = "t = Transpose<perm=[1,0]>(y) s = Mul(y, t)" if "Flatten" in keys else "s = Identity(y)"
    plan = plan_of_text(f"g (float[1,H,W] x, float[1,H,P] past) => (p) {{ {keys} {scores} p = Softmax(s) }}")
    assert [kernel["kind"] for kernel in plan].count("row") == 1


def test_a_cache_is_copied_once():
    text = """g (float[1,L,4,8] x, float[1,4,P,8] past) => (float[1,4,T,8] present) {
        y = Softmax(x)  new = Transpose<perm=[0,2,1,3]>(y)  present = Concat<axis=2>(past, new) }"""
    outputs = [kernel["output"] for kernel in plan_of_text(text)]
    assert sum("P" in output for output in outputs) == 1, outputs


def test_a_whole_slice_keeps_an_extent_that_was_read_back():
    text = """g (float[N] x) => (float[M] y) <float zero = {0}, float one = {1}, int64[1] start = {0}> {
        total = ReduceSum<keepdims=0>(x)  count = Cast<to=7>(total)  first = Cast<to=7>(zero)  step = Cast<to=7>(one)
        steps = Range(first, count, step)  end = Shape(steps)  all = Slice(steps, start, end)  sum = Add(all, steps)
        y = Cast<to=1>(sum) }"""
    assert "min(" not in plan_of_text(text)[-1]["output"]


def test_a_pooled_branch_does_not_transpose_the_others():
    """As in DeepLab's pyramid. Each convolution writes its own part of what the last one reads."""
    branches = [op("Conv", "x", noise(8, 16, 1, 1, seed=seed)) for seed in range(3)]
    pooled = op("Resize", op("GlobalAveragePool", branches[0]), None, f32([1, 1, 5, 7]), mode="linear")
    joined = op("Conv", op("Concat", *branches, pooled, axis=1), noise(8, 32, 1, 1))
    model, _ = model_of([joined], {"x": (np.float32, (2, 16, 5, 7))}, 21)
    plan = steppe.explain(model.SerializeToString(), target="sm_90")
    assert [kernel["output"] for kernel in plan["kernels"] if kernel["output"].endswith(",5,7]")] == [
        "float32[2,8,5,7]"
    ]


@pytest.mark.parametrize(("pools", "kind"), [(True, "row"), (False, "conv")])
def test_only_pooled_values_are_widened_without_the_tensor_cores(pools, kind):
    """Values that were not pooled may be any number of rows, with no larger tensor beside which their cost is small."""
    squeezed = op("Relu", op("Conv", op("GlobalAveragePool", "x") if pools else "x", noise(16, 64, 1, 1)))
    shape = ["N", 64, 7, 7] if pools else ["N", 64, 1, 1]
    model, _ = model_of([op("Conv", squeezed, noise(64, 16, 1, 1))], {"x": (np.float32, shape)}, 21)
    assert steppe.explain(model.SerializeToString(), target="sm_90")["kernels"][-1]["kind"] == kind


@pytest.mark.parametrize("length", ["L", 70000])
def test_a_variance_of_many_halves_is_finite(device, length):
    model = model_from_text(f"""g (float16[2,{length}] x) => (y) <int64[1] last = {{1}}, float one = {{1}}> {{
        squares = Mul(x, x)  mean = ReduceMean(squares, last)
        count = Shape<start=1>(x)  n = Cast<to=1>(count)  fewer = Sub(n, one)
        above = Cast<to=10>(n)  below = Cast<to=10>(fewer)
        scaled = Mul(mean, above)  y = Div(scaled, below)
    }}""")
    session = open_session(model, device)
    for size in [70000, 5] if length == "L" else [length]:
        x = noise(2, size).astype(np.float16)
        expected = np.square(x, dtype=np.float64).sum(1, keepdims=True) / (size - 1)
        np.testing.assert_allclose(session.run(None, {"x": x})[0], expected, rtol=2e-3)
