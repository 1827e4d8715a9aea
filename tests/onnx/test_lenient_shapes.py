"""Shapes that ONNX forbids or leaves open, but that ONNX Runtime takes and published models rely on."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, model_of, noise, op, ramp
from steppe import errors
from support import assert_close, check, model_from_text, onnxruntime_outputs, open_session, raises, run

SCALED = model_from_text("g (float[N] x, float rate) => (float[N] y, float[] z) { y = Mul(x, rate)  z = Neg(rate) }")
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
JOIN = model_from_text("g (float[P,C] past, float[T,D] x) => (float[?,?] y) { j = Concat<axis=0>(past, x) y = Neg(j) }")


def test_a_declared_scalar_may_be_fed_with_axes(device):
    feeds = [{"x": noise(3), "rate": rate} for rate in (f32(2), f32([3]), f32([[4]]), f32([5]), f32(6))]
    assert check(SCALED, feeds, device).stats()["plans"] == 3


def test_a_vector_for_a_scalar_may_be_bound_and_may_choose_a_branch(device):
    model = model_from_text("""g (float[N] x, int64 rate) => (float[N] y) <int64 usual = {16000}> {
        is_usual = Equal(rate, usual)
        y = If(is_usual) <then_branch = a () => (float[N] p) { p = Neg(x) },
                          else_branch = b () => (float[N] q) { q = Abs(x) }> }""")
    session, x = open_session(model, device), noise(3)
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    for rate, expected in (16000, -x), (8000, abs(x)):
        binding.bind_cpu_input("rate", i64([rate]))
        session.run_with_iobinding(binding)
        assert_close(binding.copy_outputs_to_cpu(), [expected])


@pytest.mark.parametrize("rate", [f32([1, 2, 3]), f32([])])
def test_a_declared_scalar_needs_one_element(rate):
    with raises(errors.InvalidArgument, 'input "rate" has rank 1, but must have rank 0'):
        run(SCALED, {"x": noise(3), "rate": rate})


@pytest.mark.parametrize("opset", [11, 21])
def test_a_scalar_is_reduced_along_axis_0(device, opset):
    def reduce(name, axis, **more):
        return op(name, "x", i64([axis]), **more) if opset > 17 else op(name, "x", axes=[axis], **more)

    forms = [(0, 0), (-1, 1)] if device == "cpu" else [(0, 1)]
    calls = [reduce(f"Reduce{name}", axis, keepdims=keep) for name in REDUCTIONS for axis, keep in forms]
    calls += [op(name, "x", axis=axis, keepdims=keep) for name in ("ArgMax", "ArgMin") for axis, keep in forms]
    # ONNX Runtime takes these only where it does not know the rank at load.
    unranked, feed = model_of(calls, {"x": (np.float32, None)}, opset)[0], {"x": f32(3)}
    expected = onnxruntime_outputs(unranked, feed)
    assert_close(run(model_of(calls, feed, opset)[0], feed, device), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (op("ReduceSum", "x", i64([1])), "axis 1 is out of range for a tensor of rank 0"),
        (op("ArgMax", "x", axis=-2), "axis -2 is out of range for a tensor of rank 0"),
        (op("Softmax", "x", axis=0), "axis 0 is out of range for a tensor of rank 0"),
        (op("CumSum", "x", i64(0)), "input 0 has rank 0, but needs rank 1 or more"),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_a_scalar_has_no_other_axes(call, message):
    with raises(errors.InvalidGraph, message):
        open_session(model_of([call], {"x": f32(3)}, 21)[0])


@pytest.mark.parametrize("trips", ["n", "three"], ids=["looped", "unrolled"])
@pytest.mark.parametrize("shape", ["", "[1]"], ids=["scalar", "vector"])
def test_a_loop_gives_its_body_the_ranks_that_it_declares(device, trips, shape):
    model = model_from_text(f"""g (int64[1] n, float[4,2] x) => (float[] y, bool[] z)
            <int64[1] three = {{3}}, bool[1] go = {{1}}> {{
        y, z = Loop({trips}, go) <body = b (int64{shape} i, bool{shape} going)
                => (bool[] again, float[] row, bool[] seen) {{
            again = Identity(going)  row = Gather(x, i)  seen = Identity(going) }}> }}""")
    rows, seen = ramp(4, 2)[:3], np.ones(3, bool)
    expected = [rows[:, None], seen[:, None]] if shape else [rows, seen]
    assert_close(run(model, {"n": i64([3]), "x": ramp(4, 2)}, device), expected)


def pools(opset, **window):
    window = {"kernel_shape": [3, 2], "strides": [3, 2]} | window
    calls = [op("AveragePool", "x", count_include_pad=counts, **window) for counts in (0, 1)]
    calls += [op("MaxPool", "x", outputs=2, **window), op("LpPool", "x", **window)]
    return lambda shape: model_of(calls, {"x": (np.float32, shape)}, opset)[0]


@pytest.mark.parametrize(
    ("opset", "window"),
    [
        (11, {}),
        (21, {}),
        (21, {"ceil_mode": 1}),
        (21, {"auto_pad": "VALID"}),
        (11, {"kernel_shape": [5, 2], "pads": [1, 0, 1, 0]}),
        (21, {"kernel_shape": [5, 2], "pads": [1, 0, 1, 0]}),
        (21, {"kernel_shape": [2, 2], "dilations": [2, 1]}),
    ],
    ids=str,
)
def test_a_pool_takes_an_input_shorter_than_its_window(opset, window):
    make = pools(opset, **window)
    feeds = [{"x": noise(1, 2, *size)} for size in [(7, 4), (2, 4), (1, 1), (3, 5)]]
    check(make([1, 2, "H", "W"]), feeds)
    check(make([1, 2, 2, 4]), feeds[1])


def test_only_a_short_input_takes_the_general_plan(device):
    model = pools(21)([1, 2, "H", "W"])
    assert check(model, {"x": noise(1, 2, 7, 4)}, device).stats()["plans"] == 1
    feeds = [{"x": noise(1, 2, height, 4)} for height in (2, 3, 1) * 3]
    assert check(model, feeds, device).stats()["plans"] == 2
    assert steppe.explain(model.SerializeToString(), target="cpu", shapes={"x": [1, 2, 2, 4]})["arena_problem"] is None


@pytest.mark.parametrize(("extent", "stride"), [(2, 1), (1, 2), (0, 4)])
def test_a_pool_that_would_have_no_window_is_refused(extent, stride):
    session = open_session(
        model_of([op("MaxPool", "x", kernel_shape=[3], strides=[stride])], {"x": (np.float32, [1, 1, "N"])}, 21)[0]
    )
    with raises(errors.InvalidArgument, f"has extent {extent} here ({extent} with padding), but the window needs 3"):
        session.run(None, {"x": ramp(1, 1, extent)})
    assert session.stats()["plans"] == 1


def test_concat_ignores_the_other_extents_of_an_empty_input(device):
    def feeds(*pairs):
        return [{"past": noise(*past), "x": noise(*x)} for past, x in pairs]

    regular = feeds([(1, 3), (2, 3)], [(0, 3), (2, 3)])
    irregular = feeds([(0, 0), (2, 3)], [(0, 5), (2, 3)], [(2, 3), (0, 1)], [(0, 2), (0, 3)])
    assert check(JOIN, regular, device).stats()["plans"] == 1
    assert check(JOIN, (irregular + regular) * 3, device).stats()["plans"] == 2


@pytest.mark.parametrize(
    ("declared", "x"), [("0,0", "2,3"), ("0,5", "2,3"), ("P,5", "2,3"), ("0,0", "T,D"), ("0,5", "T,D"), ("P,0", "T,D")]
)
def test_a_placeholder_may_be_declared_as_one(declared, x):
    text = f"""g (float[{declared}] past, float[{x}] x) => (float[] y) {{
        joined = Concat<axis=0>(past, x, past)  y = MatMul(joined, w) }}"""
    feed = {"past": ramp(0, int(declared[-1])), "x": ramp(2, 3)}
    assert_close(run(model_from_text(text, initializers={"w": ramp(3, 4)}), feed), [ramp(2, 3) @ ramp(3, 4)])


def test_a_loop_may_append_to_a_placeholder(device):
    model = model_from_text("""g (int64 n, float[P,C] start, float[T,3] x) => (float[?,?] y) {
        y = Loop(n, , start) <body = b (int64 i, bool go, float[?,?] old) => (bool again, float[?,?] new) {
            again = Identity(go)  new = Concat<axis=0>(old, x) }> }""")
    starts = [(3, (0, 0)), (2, (1, 3)), (0, (0, 7)), (4, (0, 7))]
    check(model, [{"n": i64(n), "start": noise(*shape), "x": noise(2, 3)} for n, shape in starts], device)


@pytest.mark.parametrize("past", [(1, 4), (4, 0)])
def test_an_input_with_rows_must_still_fit(past):
    session = open_session(JOIN)
    with raises(errors.InvalidArgument, f"extents {past[1]} and 3 on axis 1, but may differ only on axis 0"):
        session.run(None, {"past": noise(*past), "x": noise(2, 3)})
    assert session.stats()["plans"] == 1
