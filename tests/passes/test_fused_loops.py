"""Loops that become work on all their iterations at once, and those that must stay loops."""

import numpy as np
import pytest

import steppe
from operator_cases import f32, i64, noise
from support import assert_close, check, model_from_text, open_session, raises, run

CONSTANTS = {
    "yes": np.array(True),
    "half": f32(0.5),
    "zero": i64(0),
    "one": i64(1),
    "three": i64(3),
    "first": i64([0]),
    "second": i64([1]),
    "third": i64([2]),
    "fifteen": i64([15]),
    "last": i64([-1]),
    "rates": -np.abs(noise(12, 16)),
    "nothing": np.zeros((12, 16), np.float32),
    "w": noise(12, 12) / 4,
    "taps": f32([[0.4], [-0.2]]),
    "pairs": np.zeros((12, 2), np.float32),
    "rows": i64([0, 1, 2]),
    "table": i64([[1, 2], [2, 0], [0, 1]]),
}
EXTENTS = {"x": "T,B,12", "s": "B,12", "u": "T,12,1", "b": "T,1,16", "c": "T,16,1", "v": "3,T,12"}


def loop(results, starts, parameters, outputs, body, trips="steps"):
    """The iteration is `t`. `parameters` and `outputs` are float tensors, unless they name a type."""

    def declared(names):
        return "".join(f", {name if ' ' in name else f'float[] {name}'}" for name in names)

    return f"""{results} = Loop({", ".join([trips, "yes", *starts])})
        <body = step (int64 t, bool go{declared(parameters)}) => (bool on{declared(outputs)}) {{
        on = Identity(go)  {body} }}>"""


def smoothing(row, trips="steps"):
    """An exponential moving average of the rows that `row` assigns to `r`."""
    return loop("z, y", ["s"], ["h"], ["n", "o"], f"{row}  m = Mul(h, half)  n = Add(m, r)  o = Tanh(n)", trips)


# Each has its inputs, its nodes, and the number of `iterate` kernels that it becomes.
FUSED = {
    "a selective scan": ("u b c", loop("z, y", ["nothing"], ["h"], ["n", "o"], """
        ut = Gather(u, t)  bt = Gather(b, t)  ct = Gather(c, t)
        dt = Sigmoid(ut)  e = Mul(dt, rates)  decay = Exp(e)
        rest = Sub(half, decay)  drive = Mul(ut, bt)  added = Mul(rest, drive)
        kept = Mul(h, decay)  n = Add(kept, added)  o = MatMul(n, ct)"""), 1),
    "a gated linear RNN between products": ("x s", loop("z, y", ["s"], ["h"], ["n", "o"], """
        r = Gather(x, t)  p = MatMul(r, w)  g = Sigmoid(p)
        m = Mul(h, g)  n = Add(m, r)  o = MatMul(n, w)"""), 1),
    "RWKV's three states, as a Scan along a later axis": ("x s", """
        k = Transpose<perm=[1,0,2]>(x)  ones = Exp(s)
        z, den, peak, y = Scan(s, ones, s, k) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1],
            body = step (float[] a, float[] d, float[] p, float[] r)
                => (float[] a2, float[] d2, float[] p2, float[] o) {
            q = Sub(p, half)  p2 = Max(q, r)  f = Sub(q, p2)  g = Sub(r, p2)  ef = Exp(f)  eg = Exp(g)
            a1 = Mul(a, ef)  ar = Mul(eg, r)  a2 = Add(a1, ar)  d1 = Mul(d, ef)  d2 = Add(d1, eg)
            o = Div(a, d) }>""", 1),
    "an IIR filter whose state shifts": ("u", loop("z, y", ["pairs"], ["h"], ["n", "o"], """
        r = Gather(u, t)  back = MatMul(h, taps)  o = Add(r, back)
        newest = Slice(h, first, second, second)  n = Concat<axis=1>(o, newest)"""), 1),
    "a state that is normalised along a split axis": ("u b", loop("z, y", ["rates"], ["h"], ["n", "o"], """
        ut = Gather(u, t)  bt = Gather(b, t)  p = Mul(ut, bt)  a = Add(h, p)
        n = Softmax(a)  o = ReduceMax(n, last)"""), 1),
    "backwards": ("x s", smoothing("k = Sub(steps, t)  i = Sub(k, one)  r = Gather(x, i)"), 1),
    "a slice": ("x s", smoothing("""i = Unsqueeze(t, first)  j = Add(i, second)
        k = Slice(x, i, j, first)  r = Squeeze(k, first)"""), 1),
    "arithmetic on the iteration": ("x s", smoothing("""i = Div(t, three)  f = Cast<to=1>(t)  g = Sin(f)
        k = Gather(w, one)  l = Mul(k, g)  j = Min(i, three)  e = Gather(w, j)  r = Add(l, e)"""), 1),
    "assignment to a row": ("x s", loop("z, y", ["s", "x"], ["h", "all"], ["n", "more"], """
        r = Gather(x, t)  m = Mul(h, half)  n = Add(m, r)
        i = Unsqueeze(t, first)  more = ScatterND(all, i, n)"""), 1),
    "assignment to a column": ("v", loop("z, y", ["start", "v"], ["h", "all"], ["n", "more"], """
        r = Gather<axis=1>(v, t)  m = Mul(h, half)  n = Add(m, r)
        i = Unsqueeze(rows, last)  extents = Shape(i)  j = Expand(t, extents)  places = Concat<axis=1>(i, j)
        more = ScatterND(all, places, n)""").replace("z, y =", "start = ReduceSum<keepdims=0>(v, second)  z, y ="), 1),
    "a state machine, and a sum of another type": ("x s", loop(
        "state, z, path", ["zero", "s"], ["int64 q", "h"], ["int64 p", "n", "o"], """
        r = Gather(x, t)  total = ReduceSum<keepdims=0>(r)  high = Greater(total, half)  bit = Cast<to=7>(high)
        choices = Gather(table, q)  column = Gather<axis=1>(table, bit)  p = Gather(column, q)
        o = Cast<to=1>(p)  n = Add(h, r)""") + " y = Cast<to=1>(state)", 2),
    "independent iterations": ("x s", loop("z, y", ["s"], ["h"], ["n", "o"], """
        n = Identity(h)  r = Gather(x, t)  p = MatMul(r, w)  q = Add(p, h)  o = Softmax(q)"""), 0),
    "two loops, the second over the first's output": ("x s",
        smoothing("r = Gather(x, t)").replace("z, y", "z1, y1") + """
        extents = Shape(y1)  again = Gather(extents, zero)
        """ + smoothing("r = Gather(y1, t)", "again"), 2),
}  # fmt: skip
LEFT = {
    "a wide product with the state": ("x s", "big = Tile(s, wide)  " + loop("z, y", ["big"], ["h"], ["n", "o"], """
        n = MatMul(h, square)  o = Gather(x, t)""")),
    "a reduction over an open extent": ("x s", smoothing("r = ReduceSum(h, first)")),
    "assignments to one place": ("x s", loop("z, y", ["s", "x"], ["h", "all"], ["n", "more"], """
        n = Gather(x, t)  i = Div(t, three)  j = Unsqueeze(i, first)  more = ScatterND(all, j, n)""")),
    "a table that would be stored for every step": ("x s", smoothing("""k = Gather(x, t)
        l = Tile(k, wide)  p = MatMul(l, square)  r = ReduceMean(p, last)""")),
}  # fmt: skip


def model_of(inputs, nodes, more=""):
    declared = ", ".join(f"float[{EXTENTS[name]}] {name}" for name in inputs.split())
    timed = inputs.split()[0]
    text = f"""g ({declared}{more}) => (float[] y, float[] z) {{
        shape = Shape({timed})  steps = Gather(shape, {"one" if timed == "v" else "zero"})  {nodes} }}"""
    weights = {"wide": i64([1, 10]), "square": noise(120, 120) / 12}
    return model_from_text(text, initializers=CONSTANTS | weights)


def feed_of(inputs, steps, batch=7):
    named = {"T": steps, "B": batch}
    return {name: noise(*(int(named.get(one, one)) for one in EXTENTS[name].split(","))) for name in inputs.split()}


def plan_of(model):
    return steppe.explain(model.SerializeToString(), target="sm_90")


def kinds_of(model):
    return [kernel["kind"] for kernel in plan_of(model)["kernels"]]


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_loop_matches_the_reference(device, name):
    inputs, nodes, kernels = FUSED[name]
    model = model_of(inputs, nodes)
    assert kinds_of(model).count("iterate") == kernels
    assert plan_of(model)["one_graph"]
    session = check(model, [feed_of(inputs, 37), feed_of(inputs, 2, 1)], device, atol=1e-4)
    empty = feed_of(inputs, 0)
    assert_close(session.run(None, empty), run(model, empty))


@pytest.mark.parametrize("name", LEFT)
def test_other_loops_stay_loops(name):
    assert not plan_of(model_of(*LEFT[name]))["one_graph"]


def test_outer_products_are_not_stored():
    plan = plan_of(model_of(*FUSED["a selective scan"][:2]))
    assert not [kernel for kernel in plan["kernels"] if "T,12,16" in str(kernel).replace(" ", "")]


def test_linear_attention_with_large_heads_is_fused():
    model = model_from_text(
        """g (float[B,T,1024] q, float[B,T,1024] k, float[B,T,1024] v, float[B,T,8] decay, float[B,T,8] beta)
        => (y, state) {
        y, state = LinearAttention<q_num_heads=8, kv_num_heads=8>(q, k, v, "", decay, beta) }""",
        opset=27,
    )
    assert kinds_of(model).count("iterate") == 1


def test_a_trip_count_past_the_rows_fails_as_in_a_loop(device):
    model = model_of("x s", smoothing('["pick"] r = Gather(x, t)', "n_trips"), ", int64 n_trips")
    assert "iterate" in kinds_of(model)
    feed = feed_of("x s", 20)
    session = check(model, feed | {"n_trips": i64(19)}, device, atol=1e-4)
    with raises(steppe.errors.SteppeError, 'Gather "pick": index 20 is out of range for an axis of extent 20'):
        session.run(None, feed | {"n_trips": i64(10**12)})
    y, z = session.run(None, feed | {"n_trips": i64(-1)})
    assert_close([y, z], [np.zeros((0, 7, 12), np.float32), feed["s"]])


def test_a_bad_index_names_its_node_unless_the_loop_never_runs(device):
    model = model_of(
        "x s", smoothing('["pick"] k = Gather(w, places)  l = Gather(x, t)  r = Add(k, l)'), ", int64[B] places"
    )
    assert "iterate" in kinds_of(model)
    session = open_session(model, device)
    with raises(steppe.errors.SteppeError, 'Gather "pick": an index is out of range'):
        session.run(None, feed_of("x s", 20, 2) | {"places": i64([0, 12])})
    feed = feed_of("x s", 0, 2)
    assert_close(session.run(["z"], feed | {"places": i64([0, 12])}), [feed["s"]])


def test_assignments_that_count_from_the_end_keep_their_order(device):
    body = """r = Gather(x, t)  n = Add(h, r)  i = Sub(top, t)  j = Unsqueeze(i, first)  more = ScatterND(all, j, n)"""
    nodes = (
        "cut = Slice(x, first, fifteen)  extents = Shape(s)  batch = Gather(extents, zero)  top = Sub(steps, batch)  "
    )
    model = model_of("x s", nodes + loop("z, y", ["s", "cut"], ["h", "all"], ["n", "more"], body))
    assert "iterate" in kinds_of(model)
    check(model, [feed_of("x s", 12, 1), feed_of("x s", 20, 6)], device, atol=1e-4)


def test_iterations_that_only_append_do_not_race(gpu):
    """The host drives this loop, and its kernels overlap. Their parts lengthen, so the output moves as it grows."""
    body = "i = Unsqueeze(t, first)  j = Gather(ends, i)  k = Slice(x, first, j)  l = Neg(k)  n = Concat<axis=0>(h, l)"
    nodes = "z = Neg(s)  none = Slice(x, first, first)  " + loop("y", ["none"], ["h"], ["n"], body)
    check(model_of("x s", nodes, ", int64[T] ends"), [feed_of("x s", 70, 2) | {"ends": np.arange(70)}] * 4, gpu)


def test_half_states_are_rounded_at_each_step(device):
    model = model_from_text("""g (float16[T,5] x, float16[5] s) => (float16[5] z) {
        z = Scan(s, x) <num_scan_inputs=1,
            body = b (float16[5] h, float16[5] r) => (float16[5] n) { n = Add(h, r) }> }""")
    assert "iterate" in kinds_of(model)
    feed = {"x": np.full((40, 5), 0.5, np.float16), "s": np.full(5, 2048, np.float16)}
    assert_close(run(model, feed, device), [feed["s"]], 0, 0)
